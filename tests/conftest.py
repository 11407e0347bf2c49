"""Fixtures that run a test on every implementation of routing."""

import contextlib
import os
import sys
from dataclasses import dataclass, field
from unittest import mock

import digits
import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings

from capsroute import check, dynamic_routing
from capsroute.ops.backend import BACKENDS, CPU
from capsroute.ops.routing import ROUTE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
# A CPU module that is missing must fail the tests with its reason, not drop them.
INSTRUCTION_SETS = {"cpu": contextlib.nullcontext} if CPU.missing else CPU.paths()
FUSED = [*INSTRUCTION_SETS, "emulated", GPU]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@dataclass
class Kernel:
    """One implementation. `launches` holds each operator called, and its votes' address."""

    name: str
    device: str
    backend: str
    launches: list = field(default_factory=list)

    def route(self, *args, **keywords):
        return dynamic_routing(*args, backend=self.backend, **keywords)

    def run(self, tensors, **keywords):
        """Forward and backward on this device; the results come back on the CPU."""
        tensors = {name: x.to(self.device) for name, x in tensors.items()}
        self.launches.clear()
        results = check.run(tensors, backend=self.backend, **keywords)
        fused = self.backend == "native" and tensors["u_hat"].numel() > 0
        assert [name for name, _ in self.launches] == (["route", "route_backward"] if fused else [])
        return {name: y.cpu() for name, y in results.items()}

    def verify(self, tensors, **keywords):
        """`run`, with every result held to the tolerance and to its input's dtype."""
        results = self.run(tensors, **keywords)
        for name, y in results.items():
            assert y.dtype == tensors.get(name.removeprefix("grad_"), tensors["u_hat"]).dtype, name
        expected = check.Expected({name: x.cpu() for name, x in tensors.items()}, **keywords)
        shares = expected.shares(results)
        assert max(shares.values()) <= 1, shares
        return results

    def verify_case(self, case):
        return self.verify(case.tensors(self.device), **case.keywords())


def _recorded(backend, launches):
    def recording(name, operator):
        def record(*arguments):
            launches.append((name, arguments[ROUTE.option_count].data_ptr()))
            return operator(*arguments)

        return record

    routing = {n: recording(n, backend.operators[n]) for n in ("route", "route_backward")}
    return mock.patch.object(backend, "operators", backend.operators | routing)


def _kernel(name):
    device = "cuda" if name == "cuda" else "cpu"
    kernel = Kernel(name, device, "reference" if name == "reference" else "native")
    with contextlib.ExitStack() as stack:
        if name == "emulated":
            stack.enter_context(emulator.active())
        elif name in INSTRUCTION_SETS:
            stack.enter_context(INSTRUCTION_SETS[name]())
        stack.enter_context(_recorded(BACKENDS[device], kernel.launches))
        yield kernel


@pytest.fixture(params=["reference", *FUSED])
def kernel(request):
    """The reference, each instruction set, the emulated CUDA kernels, and a GPU.

    The emulator runs each GPU thread as a fiber: keep votes under some 50,000 elements.
    """
    yield from _kernel(request.param)


@pytest.fixture(params=FUSED)
def fused(request):
    """Like `kernel`, without the reference."""
    yield from _kernel(request.param)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Each real device, with its operators untouched, as torch.compile needs them."""
    return request.param


@pytest.fixture(params=["emulated", GPU])
def gpu(request):
    """The device of the CUDA module's operators: a real GPU, or the CPU under the emulator."""
    with emulator.active(seed=2) if request.param == "emulated" else contextlib.nullcontext():
        yield "cpu" if request.param == "emulated" else "cuda"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_a_folder_with_digits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits.save()


@pytest.fixture
def in_a_folder_with_colours(in_a_folder_with_digits):
    digits.save_colours()
