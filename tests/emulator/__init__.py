"""The CUDA kernels and their launch plan, run on the CPU. docs/cuda.md says what that proves."""

import contextlib
import functools
import importlib.util
import threading
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from capsroute.ops.backend import BACKENDS, COMPOSITES, OPERATORS, CudaBackend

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

_COMPILED = [
    *(
        name + ending
        for name in ("route", "linear", "squash", "margin")
        for ending in ("", "_backward")
    ),
    "transform_maps",
    "flag_outliers",
    "convolve_outliers",
]
_library = torch.library.Library("capsroute_emulated", "DEF")
_library.define("guard(Tensor x) -> Tensor")
for _name in _COMPILED:
    _library.define(str(OPERATORS[_name]._schema).removeprefix("capsroute::"))
_one_at_a_time = threading.Lock()


@functools.cache
def module():
    """The compiled emulator: `plan` and `force_plan` as in `capsroute._cuda`, and `last_plan`."""
    spec = importlib.util.spec_from_file_location("_emulator", build())
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _unguarded(y):
    return torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device="cpu").copy_(y)


def _on_guarded_memory(name, *arguments):
    """An operator whose every array, given or made, ends at a page that faults."""
    emulated = torch.ops.capsroute_emulated
    with _one_at_a_time, torch.no_grad():
        try:
            moved = tree_map_only(torch.Tensor, emulated.guard, arguments)
            return tree_map_only(torch.Tensor, _unguarded, getattr(emulated, name)(*moved))
        finally:
            module().release()


class EmulatedBackend(CudaBackend):
    """The CUDA backend, for CPU tensors."""

    def __init__(self):
        self.module, self.missing, self.warned = module(), None, set()
        compiled = {name: functools.partial(_on_guarded_memory, name) for name in _COMPILED}
        self.operators = COMPOSITES | compiled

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
