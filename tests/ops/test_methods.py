"""The race between a GPU's methods, with stand-in methods and timings."""

import contextlib
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from capsroute import CapsNet, capsule_linear, dynamic_routing
from capsroute.ops import clocks, methods
from capsroute.ops.backend import BACKENDS
from capsroute.ops.precision import precision_of

pytestmark = pytest.mark.usefixtures("seeded")


class Options(NamedTuple):
    bias: torch.Tensor | None = None


def product(options, x, weight):
    return (x @ weight,)


def broken(options, x, weight):
    raise RuntimeError("no such kernel")


def starved(options, x, weight):
    raise torch.OutOfMemoryError


def wrong_gradient(options, x, weight):
    return (x @ (1.01 * weight - 0.01 * weight.detach()),)


METHODS = {
    "established": product,
    "fast": product,
    "faster": product,
    "barely faster": product,
    "slow": product,
    "broken": broken,
    "starved": starved,
    "wrong": lambda *arguments: (1.01 * product(*arguments)[0],),
    "nan": lambda *arguments: (torch.nan * product(*arguments)[0],),
    "wrong gradient": wrong_gradient,
}
SECONDS = {"established": 10, "fast": 8, "faster": 7, "barely faster": 9.9, "slow": 11}


@pytest.fixture(autouse=True)
def _racing(monkeypatch):
    monkeypatch.setattr(methods, "RESULTS", {})
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture
def ran(monkeypatch):
    """Every stand-in method that has run. It takes as long as SECONDS says, or else no time."""
    log = []

    def logged(name):
        return lambda *arguments: log.append(name) or METHODS[name](*arguments)

    monkeypatch.setattr(BACKENDS["cpu"], "is_gpu", True)
    monkeypatch.setattr(methods, "_CHOICES", dict(methods._CHOICES))
    monkeypatch.setattr(clocks, "best_seconds", lambda call, *_: call() and SECONDS.get(log[-1], 0))
    methods.Choice("a product", Options, {name: logged(name) for name in METHODS})
    return log


def pick(*challengers, rows=3, x=None):
    x = torch.zeros(rows, 4) if x is None else x
    if not methods.are_open(x.device):
        return "established"
    return methods._CHOICES["a product"].pick(
        challengers, Options(), x, torch.zeros(4, 5).requires_grad_()
    )


@pytest.mark.parametrize(
    ("challengers", "winner"),
    [
        (("fast", "faster", "slow"), "faster"),
        (("slow",), "established"),
        (("barely faster",), "established"),
        ((), "established"),
    ],
)
def test_the_fastest_wins_if_it_is_clearly_faster(ran, challengers, winner):
    assert pick(*challengers) == winner


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("broken", "raised RuntimeError: no such kernel"),
        ("starved", "raised OutOfMemoryError"),
        ("wrong", "differ from those of established by 0.01"),
        ("nan", "differ"),
        ("wrong gradient", "differ"),
    ],
)
def test_a_method_that_raises_or_disagrees_is_dropped_with_one_warning(ran, method, reason):
    with pytest.warns(
        UserWarning, match=f"will not use {method} for a product .*{reason}"
    ) as caught:
        assert [pick(method, "fast") for _ in range(2)] == ["fast"] * 2
    assert len(caught) == 1


def test_a_race_without_memory_keeps_the_established_method(ran, monkeypatch):
    monkeypatch.setitem(METHODS, "established", starved)
    with pytest.warns(UserWarning, match="no memory"):
        assert pick("fast") == "established"


def test_each_shape_and_setting_races_once(ran):
    pick("fast")
    ran.clear()
    pick("fast")
    assert ran == []
    pick("fast", rows=2)
    with torch.no_grad():
        pick("fast")
    with precision_of(torch.backends.cudnn.conv, "ieee"):
        pick("fast")
    with methods.for_a_graph():
        pick("fast")
    assert [heat.in_a_graph for heat in methods.RESULTS] == [False] * 4 + [True]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_nothing_is_timed_without_the_flag_or_where_results_must_repeat(ran, monkeypatch):
    with deterministic():
        assert pick("fast") == "established"
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert pick("fast") == "established"
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    assert pick("fast") == "established"
    assert ran == []


def test_a_capture_times_nothing_and_keeps_earlier_winners(ran, monkeypatch):
    pick("fast")
    ran.clear()
    monkeypatch.setattr(methods, "_is_capturing", lambda _: True)
    assert (pick("fast"), pick("fast", rows=2), ran) == ("fast", "established", [])
    monkeypatch.setattr(methods, "_is_capturing", lambda _: False)
    assert pick("fast", rows=2) == "fast"


def test_a_race_is_unseen_by_the_caller(ran):
    state, packed = torch.get_rng_state(), []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(packed.append, print):
        assert pick("fast", x=torch.full((3, 4), torch.nan)) == "fast"
    assert packed == []
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def last_method_wins(monkeypatch):
    times = iter(0.5**k for k in range(100))
    monkeypatch.setattr(clocks, "best_seconds", lambda *_: next(times))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "capsroute")
        yield


def winners():
    return [result.winner for result in methods.RESULTS.values()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_real_methods_agree_on_every_option(gpu, last_method_wins, dtype):
    x, weight, bias, logits = (
        torch.randn(s, device=gpu).requires_grad_()
        for s in [(5, 9, 4), (9, 3, 6, 4), (3, 6), (9, 3)]
    )
    options = dict(bias=bias, logits=logits, mask=x[..., 0] > 0, return_couplings=True)
    with torch.autocast(gpu, dtype, enabled=dtype != torch.float32):
        v, _ = checkpoint(capsule_linear, x, weight, use_reentrant=False, **options)
    v.sum().backward()
    dynamic_routing(x[:, :, None])
    assert winners() == ["kernel"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_races_for_fixed_sizes(device, last_method_wins, monkeypatch, dynamic):
    if device == "cpu":
        # The CPU's own kernels stand in for both methods.
        monkeypatch.setattr(BACKENDS["cpu"], "is_gpu", True)
        monkeypatch.setattr(BACKENDS["cpu"], "fuses_layer", False)
    x, weight = (torch.randn(s, device=device).requires_grad_() for s in [(5, 9, 4), (9, 3, 6, 4)])
    compiled = torch.compile(capsule_linear, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(x, weight), capsule_linear(x, weight, backend="reference"))
    assert winners() == ([] if dynamic else ["kernel"])


def test_a_calls_time_is_that_of_its_best_turn(monkeypatch):
    now, lengths = [0.0], iter([0.003, 0.009, 0.009, 0.001, 0.003, 0.004, 0.004])
    monkeypatch.setattr(clocks.time, "perf_counter", lambda: now[-1])
    taken = clocks.best_seconds(lambda: now.append(now[-1] + next(lengths)), torch.device("cpu"))
    assert taken == pytest.approx(0.002)


@pytest.mark.gpu
def test_a_capsnet_races_and_no_method_is_dropped():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "capsroute")
        model, images = CapsNet().cuda(), torch.rand(128, 1, 28, 28, device="cuda")
        model(images)
        with torch.autocast("cuda", torch.bfloat16), methods.for_a_graph():
            model(images)
    assert len(winners()) == 6
