"""The layer's CUDA kernels, on each path through their plan. tests/ops/test_linear.py has more."""

import contextlib
import math

import emulator
import pytest
import torch
from harness import assert_same_bits

from capsroute import capsule_linear, check
from capsroute.check import BASE_OPTIONS, Case
from capsroute.ops import methods, votes
from capsroute.ops.backend import BACKENDS

OVER_OUTPUTS = tuple(option for option in BASE_OPTIONS if option not in ("inputs", "detach"))
# B, I, J, D and E.
SIZES = {
    "one of each": (1, 1, 1, 1, 1),
    "as MNIST": (40, 21, 10, 16, 8),
    "many ranges": (3, 150, 2, 8, 8),
    "a warp's last lanes idle": (5, 9, 9, 7, 3),
    "one stage": (17, 7, 32, 16, 16),
    "narrow tiles": (33, 5, 19, 8, 12),
    "several parts": (300, 3, 3, 9, 9),
}


@pytest.fixture(autouse=True)
def _only_the_kernel(monkeypatch):
    def form(x, weight, formed=votes.form):
        assert x.dtype == torch.float64 or not methods._forced, "the votes were formed in memory"
        return formed(x, weight)

    monkeypatch.setattr(votes, "form", form)


def case_of(name, **keywords):
    return Case(SIZES[name][:4], E=SIZES[name][4], **keywords)


def run(case, device, **changed):
    tensors = case.tensors(device) | {name: x.to(device) for name, x in changed.items()}
    with methods.forced("kernel"):
        return check.run(tensors, backend="native", **case.keywords())


def verify(case, device, **changed):
    expected = check.Expected(case.tensors() | changed, **case.keywords())
    shares = expected.shares(run(case, device, **changed))
    assert max(shares.values()) <= 1, shares


@contextlib.contextmanager
def in_microbatches(device):
    module = BACKENDS[device].module
    before = module.set_layer_microbatch(1)
    try:
        yield
    finally:
        module.set_layer_microbatch(before)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("layout", ["contiguous", "shared"])
@pytest.mark.parametrize(
    "options", [(), OVER_OUTPUTS, BASE_OPTIONS, ("inputs", "leaky"), ("mask", "detach")], ids=str
)
def test_small_sizes_and_options(gpu, name, layout, options):
    verify(case_of(name, layout=layout, options=options), gpu)


@pytest.mark.parametrize("r", [1, 2, 5])
@pytest.mark.parametrize(
    "options", [(), OVER_OUTPUTS, ("inputs", "mask"), ("detach", "bias")], ids=str
)
def test_other_iterations(gpu, r, options):
    verify(case_of("a warp's last lanes idle", r=r, options=options), gpu)


@pytest.mark.parametrize("layout", ["contiguous", "shared"])
@pytest.mark.parametrize("options", [OVER_OUTPUTS, BASE_OPTIONS], ids=["outputs", "inputs"])
def test_microbatches(gpu, layout, options):
    with in_microbatches(gpu):
        verify(Case((70, 5, 10, 6), E=4, layout=layout, options=options), gpu)


@pytest.mark.parametrize("scale", [0, 1e-20, 100, 1e15])
@pytest.mark.parametrize("options", [(), ("leaky",), ("inputs",)], ids=str)
def test_small_and_huge_votes(gpu, scale, options):
    verify(case_of("a warp's last lanes idle", scale=scale, options=options), gpu)


@pytest.mark.parametrize(
    "options", [("logits", "couplings"), ("logits", "leaky"), ("logits", "inputs")], ids=str
)
def test_far_and_closed_logits(gpu, options):
    case = case_of("a warp's last lanes idle", options=options)
    logits = case.tensors()["logits"]
    logits[0] -= 200
    logits[1] += 200
    logits[2] = logits[3, 4] = logits[4, :, 2] = -math.inf
    verify(case, gpu, logits=logits)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e10])
def test_a_bad_sample_changes_no_bit_of_another(gpu, poison):
    case = case_of("as MNIST")
    x = case.tensors()["x"]
    x[0, 3, -1] = poison
    clean, spoilt = run(case, gpu), run(case, gpu, x=x)
    assert spoilt["v"][0].isnan().any() != math.isfinite(poison)
    for name in ("v", "grad_x"):
        assert torch.equal(spoilt[name][1:], clean[name][1:])


@pytest.mark.parametrize("name", ["as MNIST", "one stage", "many ranges"])
def test_no_order_of_threads_changes_a_bit(name):
    case, results = case_of(name, options=OVER_OUTPUTS, scale=20), []
    for seed in range(4):
        with emulator.active(seed):
            results.append(run(case, "cpu"))
    assert_same_bits(results[1:], results[:-1])
    assert max(check.Expected(case.tensors(), **case.keywords()).shares(results[0]).values()) <= 1


@pytest.mark.parametrize("shape", [(2, 33, 4, 4), (2, 4, 17, 4), (2, 4, 4, 17)], ids=str)
def test_larger_sizes_keep_the_products(gpu, shape, monkeypatch):
    monkeypatch.undo()
    x, weight = torch.rand(3, 2, shape[3], device=gpu), torch.rand(shape, device=gpu)
    with methods.forced("kernel"):
        v = capsule_linear(x, weight, backend="native")
    assert torch.equal(v, capsule_linear(x, weight, backend="native"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case((128, 1152, 10, 16), E=8),
        Case((5000, 144, 16, 16), E=16, options=OVER_OUTPUTS),
        Case((64, 3000, 32, 8), E=8, layout="shared", options=("inputs", "mask")),
    ],
    ids=str,
)
def test_full_sizes_repeat_their_bits(case):
    results = run(case, "cuda")
    assert_same_bits(results, run(case, "cuda"))
    assert (
        max(check.Expected(case.tensors("cuda"), **case.keywords()).shares(results).values()) <= 1
    )
