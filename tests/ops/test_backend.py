"""Where no kernel can run: one warning and the reference, or an error if one is required."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch

from capsroute import dynamic_routing, squash
from capsroute.check import Case
from capsroute.ops import backend
from capsroute.ops.backend import CPU, CUDA, CompiledBackend, is_fused

GPU = torch.device("cuda", 0)
VOTES = Case((2, 6, 3, 4)).tensors()["u_hat"]
pytestmark = pytest.mark.filterwarnings("error:capsroute")


@pytest.fixture(autouse=True)
def forget_warnings(monkeypatch):
    for compiled in (CPU, CUDA):
        monkeypatch.setattr(compiled, "warned", set())


@pytest.fixture
def no_cpu_kernel(monkeypatch):
    monkeypatch.setattr(CPU, "missing", "no compiler was found; install one")


@pytest.fixture
def pretend_cuda(monkeypatch):
    def pretend(**module):
        fresh = backend.CudaBackend("cuda")
        fresh.module, fresh.missing = SimpleNamespace(**module), None
        monkeypatch.setitem(backend.BACKENDS, "cuda", fresh)

    return pretend


@pytest.mark.usefixtures("no_cpu_kernel")
def test_a_missing_kernel_warns_once_at_the_call_with_the_cause():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first, second = dynamic_routing(VOTES), dynamic_routing(VOTES.double())
    (warning,) = caught
    assert "no compiler was found; install one" in str(warning.message)
    assert warning.filename == __file__
    assert torch.equal(first, dynamic_routing(VOTES, backend="reference"))
    assert torch.equal(second, dynamic_routing(VOTES.double(), backend="reference"))


@pytest.mark.usefixtures("no_cpu_kernel")
def test_native_raises_every_time():
    for _ in range(2):
        with pytest.raises(RuntimeError, match="no compiler was found; install one"):
            dynamic_routing(VOTES, backend="native")


@pytest.mark.usefixtures("no_cpu_kernel")
def test_the_fallback_compiles_to_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda u: dynamic_routing(u), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="no compiler was found"):
        v = compiled(VOTES)
    torch.testing.assert_close(v, dynamic_routing(VOTES, backend="reference"))


def test_another_kind_of_device_falls_back_in_silence():
    assert not is_fused("auto", torch.device("mps"), VOTES.shape)
    with pytest.raises(RuntimeError, match="no kernel for mps"):
        is_fused("native", torch.device("mps"), VOTES.shape)


def test_a_row_past_the_cuda_limit_is_declined(pretend_cuda):
    pretend_cuda(MAX_ROW=2000, runs_on=lambda _: True)
    assert is_fused("native", GPU, (1, 1, 1, 2000))
    with pytest.warns(UserWarning, match="up to 2,000"):
        assert not is_fused("auto", GPU, (1, 1, 1, 2001))


@pytest.mark.parametrize(
    ("name", "capability", "advice"),
    [
        ("T4", (7, 5), r"T4.*TORCH_CUDA_ARCH_LIST=7\.5"),
        ("GTX 1080", (6, 1), r"capability 7\.5 or later, which GTX 1080 is not"),
    ],
)
def test_a_gpu_with_no_kernel_is_named(pretend_cuda, monkeypatch, name, capability, advice):
    pretend_cuda(runs_on=lambda _: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    with pytest.raises(RuntimeError, match=advice):
        is_fused("native", GPU, VOTES.shape)


@pytest.mark.gpu
def test_a_row_past_the_cuda_limit_runs_on_the_reference():
    too_wide = torch.ones(1, 1, 1, CUDA.module.MAX_ROW + 1, device="cuda")
    with pytest.warns(UserWarning, match="J·D up to"):
        v = dynamic_routing(too_wide, r=1)
    torch.testing.assert_close(v, squash(too_wide[0]))
    with pytest.raises(RuntimeError, match="J·D up to"):
        dynamic_routing(too_wide, backend="native")


def test_a_module_that_was_left_out_gives_the_recorded_reason(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "PACKAGE", tmp_path)
    assert "capsroute._absent is not built" in CompiledBackend("absent").missing
    (tmp_path / "_skipped.json").write_text(json.dumps({"absent": "nvcc is too old"}))
    assert CompiledBackend("absent").missing == "nvcc is too old"


def test_a_module_that_does_not_load_gives_its_error(monkeypatch, tmp_path):
    (tmp_path / "_broken.py").write_text("raise ImportError('undefined symbol: aoti')")
    monkeypatch.setattr("capsroute.__path__", [str(tmp_path)])
    reason = CompiledBackend("broken").missing
    assert "undefined symbol: aoti" in reason
    assert "reinstall" in reason
