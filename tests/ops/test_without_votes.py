"""The layer for a shared weight by single steps, as a GPU and the fallback run it."""

from dataclasses import replace

import pytest
import torch
from layer_harness import Layer, arguments, assert_is_the_layer, without_layer_kernel
from torch.utils.flop_counter import FlopCounterMode

from capsroute import capsule_linear, check
from capsroute.check import BASE_OPTIONS, OPTIONS, Case
from capsroute.ops import methods, votes
from capsroute.ops.backend import BACKENDS, Backend

BUT_COSINE = tuple(option for option in OPTIONS if option != "cosine")
ATTACHED = tuple(option for option in BUT_COSINE if option != "detach")
SHARED = Case((3, 21, 4, 8), E=5, layout="shared")
OPTION_SETS = [
    (),
    *((option,) for option in BUT_COSINE),
    BASE_OPTIONS,
    BUT_COSINE,
    ATTACHED,
    ("detach", "query", "scaled", "bias"),
    ("replace", "logits", "mask", "couplings"),
]


@pytest.fixture
def formed(monkeypatch):
    """The shape of each tensor of votes that has been formed."""
    shapes, form = [], votes.form

    def record(x, weight):
        u_hat = form(x, weight)
        shapes.append(u_hat.shape)
        return u_hat

    monkeypatch.setattr(votes, "form", record)
    return shapes


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", Backend("cpu"))


def verify(case, device, formed):
    expected = check.Expected(case.tensors(), **case.keywords())
    formed.clear()
    with check.full_precision():
        shares = expected.shares(check.run(case.tensors(device), **case.keywords()))
    assert formed == []
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
def test_the_fallback_forms_no_votes(no_kernels, formed, options):
    for changes in ({}, {"r": 1}, {"r": 4, "dtype": torch.float64}, {"dtype": torch.bfloat16}):
        verify(replace(SHARED, options=options, **changes), "cpu", formed)


@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
def test_a_gpu_forms_no_votes(gpu, formed, options):
    for changes in ({}, {"shape": (2, 21, 4, 16), "E": 16, "dtype": torch.float16}):
        verify(replace(SHARED, options=options, **changes), gpu, formed)


@pytest.mark.parametrize(
    "changes",
    [{"options": ("cosine",)}, {"E": 9}, {"shape": (3, 2, 4, 8)}, {"layout": "contiguous"}],
    ids=["cosine", "long inputs", "few inputs", "not shared"],
)
def test_other_calls_form_their_votes(no_kernels, formed, changes):
    case = replace(SHARED, **changes)
    Layer(case, "auto")(*arguments(case))
    assert formed == [case.shape]


def test_the_reference_and_the_tracers_form_the_votes(no_kernels, formed):
    Layer(SHARED, "reference")(*arguments(SHARED))
    with FlopCounterMode(display=False):
        Layer(SHARED, "auto")(*arguments(SHARED))
    assert formed == [SHARED.shape] * 2


def test_batched_products_may_still_challenge_it(gpu, formed):
    with methods.forced("products"):
        Layer(SHARED)(*arguments(SHARED, gpu))
    assert formed == [SHARED.shape]


@pytest.mark.parametrize("shape", [(0, 21, 4, 8), (3, 21, 0, 8), (3, 0, 4, 8)], ids=str)
def test_an_empty_axis(shape):
    case = replace(SHARED, shape=shape, options=BUT_COSINE)
    assert max(check.errors(case).values()) <= 1


def test_constant_couplings_have_a_gradient_of_zero(no_kernels):
    x, weight = arguments(SHARED)
    _, c = capsule_linear(x.detach(), weight, 1, return_couplings=True)
    assert not torch.autograd.grad(c.sum(), weight)[0].any()


def test_gradgradcheck(device, monkeypatch):
    without_layer_kernel(monkeypatch, by_steps=True)
    case = Case((2, 7, 2, 3), E=2, layout="shared", dtype=torch.float64, options=ATTACHED)
    x, *others = arguments(case, device)
    given = x.detach().nan_to_num().requires_grad_(), *others
    assert torch.autograd.gradgradcheck(Layer(case), given, fast_mode=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(device, monkeypatch, dynamic):
    without_layer_kernel(monkeypatch, by_steps=True)
    case = replace(SHARED, options=BUT_COSINE, dtype=torch.float64)
    compiled = torch.compile(Layer(case), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert assert_is_the_layer(compiled, case, device) == {}
