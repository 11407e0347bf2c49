"""One backend for each kind of device: its kernels, whether they can run, and if not, why."""

import contextlib
import functools
import importlib
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .tracing import constant_under_compile, needs_plain_torch

BackendName = Literal["auto", "native", "reference"]
Switch = Callable[[], contextlib.AbstractContextManager[None]]

LIBRARY = torch.library.Library("capsroute", "DEF")
OPERATORS: dict[str, Callable[..., Any]] = {}
# The CUDA operators that are Python functions of other operators, and not compiled themselves.
COMPOSITES: dict[str, Callable[..., Any]] = {}
PACKAGE = Path(__file__).parents[1]


def define(schema: str) -> Callable[..., Any]:
    """Define an operator. It is done here and not in C++, since either module may be absent."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    OPERATORS[name] = getattr(torch.ops.capsroute, name).default
    return OPERATORS[name]


def check_same_device(first: Tensor, *others: Tensor | None) -> None:
    """One meta argument sends a whole call to the fake kernel, whose results hold no values."""
    if any(x is not None and x.device != first.device for x in others):
        raise RuntimeError("every tensor must be on the same device")


class Backend:
    """A kind of device that has no kernels, such as "mps"."""

    # Whether the layer takes its own kernels without a race, unless its sizes are against them.
    fuses_layer = False
    # Whether it has the CUDA module's operators, some of which are methods that must win a race.
    is_gpu = False
    # Whether routing also reads votes in place whose innermost axis is the batch, and not D.
    reads_across_samples = False

    def __init__(self, kind: str) -> None:
        self.operators = OPERATORS
        self.missing: str | None = f"there is no kernel for {kind} tensors"

    def why_missing(self, device: torch.device) -> str | None:
        """Why no kernel runs on `device`, and how to fix that; None when one does."""
        return self.missing

    def widest_row(self, device: torch.device) -> int:
        """The largest J·D that a kernel takes on `device`; -1 where there is no kernel."""
        return -1 if self.why_missing(device) else sys.maxsize

    def warn(self, reason: str) -> None:
        """Say that the reference runs. Where there never was a kernel, that is no news."""

    def paths(self) -> dict[str, Switch]:
        """The kernels' paths, each with a context that forces it for the whole process."""
        return {}


class MetaBackend(Backend):
    """Tensors without data, which the operators' fake kernels serve."""

    def widest_row(self, device: torch.device) -> int:
        return sys.maxsize


class CompiledBackend(Backend):
    """A kind of device whose kernels are in the compiled module `capsroute._KIND`."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.module: Any = None
        self.warned: set[str] = set()
        name = f"capsroute._{kind}"
        try:
            self.module, self.missing = importlib.import_module(name), None
        except ModuleNotFoundError:
            # setup.py records why it left a module out.
            record = PACKAGE / "_skipped.json"
            skipped = json.loads(record.read_text()) if record.exists() else {}
            self.missing = skipped.get(
                kind, f"{name} is not built; run `pip install .` in the checkout"
            )
        except ImportError as error:
            self.missing = (
                f"{name} does not load beside torch {torch.__version__} ({error}); reinstall"
                " from the checkout with `pip install --no-build-isolation --no-cache-dir .`"
            )

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"capsroute is using its slow PyTorch reference: {reason}", stacklevel=6)


class CpuBackend(CompiledBackend):
    fuses_layer = reads_across_samples = True

    def paths(self) -> dict[str, Switch]:
        names = self.module.instruction_sets()
        sets = {name: functools.partial(self._instruction_set, name) for name in names}
        return {**sets, "samples in lanes": self._samples_in_lanes}

    @contextlib.contextmanager
    def _samples_in_lanes(self) -> Iterator[None]:
        self.module.force_samples_in_lanes(True)
        try:
            yield
        finally:
            self.module.force_samples_in_lanes(False)

    @contextlib.contextmanager
    def _instruction_set(self, name: str) -> Iterator[None]:
        before = self.module.instruction_set()
        self.module.set_instruction_set(name)
        try:
            yield
        finally:
            self.module.set_instruction_set(before)


class CudaBackend(CompiledBackend):
    OLDEST = (7, 5)
    is_gpu = True

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        # Asked at a GPU's first use, since asking opens a context on it.
        self._why_unfit = functools.cache(self._ask_gpu)

    def why_missing(self, device: torch.device) -> str | None:
        return self.missing or self._why_unfit(device)

    def _ask_gpu(self, device: torch.device) -> str | None:
        if self.module.runs_on(device.index):
            return None
        name, capability = (
            torch.cuda.get_device_name(device),
            torch.cuda.get_device_capability(device),
        )
        if capability < self.OLDEST:
            return f"the CUDA kernel needs a GPU of capability 7.5 or later, which {name} is not"
        return (
            f"the CUDA kernel was not compiled for {name};"
            " reinstall capsroute with TORCH_CUDA_ARCH_LIST={}.{}".format(*capability)
        )

    def widest_row(self, device: torch.device) -> int:
        return -1 if self.why_missing(device) else self.module.MAX_ROW

    def paths(self) -> dict[str, Switch]:
        switches: dict[str, Switch] = {"automatic": self._plan}
        for team in self.module.TEAMS:
            switches[team] = functools.partial(self._plan, team=team)
            switches[f"{team}, streaming"] = functools.partial(self._plan, team=team, slots=2)
        return switches

    @contextlib.contextmanager
    def _plan(self, **forced: Any) -> Iterator[None]:
        self.module.force_plan(**forced)
        try:
            yield
        finally:
            self.module.force_plan()


CPU, CUDA = CpuBackend("cpu"), CudaBackend("cuda")
BACKENDS: dict[str, Backend] = {"cpu": CPU, "cuda": CUDA, "meta": MetaBackend("meta")}


def kind_of(x: Tensor) -> str:
    """`x.device.type`, which takes several times as long."""
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type


def backend_of(device: torch.device) -> Backend:
    return BACKENDS.get(device.type) or Backend(device.type)


@constant_under_compile
def _widest_row(device: torch.device) -> int:
    return backend_of(device).widest_row(device)


@constant_under_compile
def _decline(device: torch.device, required: bool) -> bool:
    backend = backend_of(device)
    reason = backend.why_missing(device) or (
        f"the CUDA kernel takes J·D up to {_widest_row(device):,}; route fewer or shorter capsules"
    )
    if required:
        raise RuntimeError(f'backend="native" cannot run: {reason}')
    backend.warn(reason)
    return False


def allows_kernels(name: BackendName) -> bool:
    """Whether the `backend` argument, and whatever is tracing the call, let a kernel run."""
    if name not in ("auto", "native", "reference"):
        raise ValueError(f'backend must be "auto", "native" or "reference", got {name!r}')
    return name != "reference" and not needs_plain_torch()


def suit_kernels(*tensors: Tensor | None) -> bool:
    """Whether they are ordinary, dense and not empty, on one device that has kernels.

    For the calls that have a plain form which is not slow, and so fall back without a warning.
    """
    device = None
    for x in tensors:
        if x is None:
            continue
        ordinary = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        if not ordinary or x.is_nested or x.numel() == 0:
            return False
        if device is None:
            device = x.device
        elif x.device != device:
            return False
    return device is not None and _widest_row(device) > 0


def is_fused(name: BackendName, device: torch.device, shape: Sequence[int]) -> bool:
    """Whether a kernel is to route votes of `shape`. If none can, warn once, or raise."""
    B, I, J, D = shape
    return (
        allows_kernels(name)
        # The comparison stays out here, where torch.compile can make it with symbolic sizes.
        and (_widest_row(device) >= J * D or _decline(device, name == "native"))
        and B * I * J * D != 0
    )
