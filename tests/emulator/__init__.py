"""The CUDA kernels and their launch plan, run on the CPU. docs/cuda.md says what that proves."""

import contextlib
import functools
import importlib.util
from typing import NamedTuple
from unittest import mock

import torch

from capsroute.ops import microbatches
from capsroute.ops.backend import BACKENDS, OPERATORS, CudaBackend
from capsroute.ops.linear import LINEAR
from capsroute.ops.routing import ROUTE

from .build import build


class Limits(NamedTuple):
    sms: int
    shared_per_block: int
    shared_per_sm: int
    shared_reserved: int = 1024
    clusters: bool = False
    cooperative: bool = True


KIB = 1024
GPUS = {
    "sm_75": Limits(68, 64 * KIB, 64 * KIB, 0),  # RTX 2080 Ti
    "sm_80": Limits(108, 163 * KIB, 164 * KIB),  # A100
    "sm_86": Limits(82, 99 * KIB, 100 * KIB),  # RTX 3090
    "sm_89": Limits(128, 99 * KIB, 100 * KIB),  # RTX 4090
    "sm_90": Limits(132, 227 * KIB, 228 * KIB, clusters=True),  # H100
    "sm_100": Limits(148, 227 * KIB, 228 * KIB, clusters=True),  # B200
    "sm_120": Limits(170, 99 * KIB, 100 * KIB, clusters=True),  # RTX 5090
}
# So small that cases which the emulator runs quickly need every kind of team.
SMALL_GPU = Limits(8, 32 * KIB, 33 * KIB, clusters=True)

_library = torch.library.Library("capsroute_emulated", "DEF")
for _schema in ROUTE.schemas:
    _library.define(_schema)


@functools.cache
def module():
    """The compiled emulator: `plan` and `force_plan` as in `capsroute._cuda`, and `last_plan`."""
    spec = importlib.util.spec_from_file_location("_emulator", build())
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


class EmulatedBackend(CudaBackend):
    """The CUDA backend, for CPU tensors."""

    def __init__(self):
        self.module, self.missing, self.warned = module(), None, set()
        self.operators = OPERATORS | {
            "route": torch.ops.capsroute_emulated.route.default,
            "route_backward": torch.ops.capsroute_emulated.route_backward.default,
            "linear": LINEAR.flat(microbatches.forward),
            "linear_backward": LINEAR.flat(microbatches.backward),
        }

    def why_missing(self, device):
        return None


@contextlib.contextmanager
def active(seed=0, limits=SMALL_GPU):
    """Send CPU tensors to the emulated CUDA kernels, with threads in an order set by `seed`."""
    module().configure(seed, *limits)
    with mock.patch.dict(BACKENDS, cpu=EmulatedBackend()):
        try:
            yield module()
        finally:
            module().force_plan()
