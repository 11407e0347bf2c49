"""The other routing rules on every backend: their combinations and their edge cases."""

import itertools
import math

import pytest
import torch
from harness import assert_same_bits
from torch.testing import assert_close

from capsroute import check, squash
from capsroute.check import BASE_OPTIONS, LAYOUTS, RULES, Case

SHAPE = (3, 19, 5, 8)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TENSORS = ("bias", "logits", "mask")
either_axis = pytest.mark.parametrize("axis", [(), ("inputs",)], ids=["outputs", "inputs"])
by_direction = pytest.mark.parametrize("agreement", ["unit", "cosine"])
every_agreement = pytest.mark.parametrize(
    "agreement", [(), ("unit",), ("cosine",)], ids=["squash", "unit", "cosine"]
)


def assert_finite(results):
    assert [name for name, y in results.items() if not y.isfinite().all()] == []


@every_agreement
@pytest.mark.parametrize(
    "options",
    [(), ("detach",), ("inputs", "mask"), (*TENSORS, "leaky", "couplings"), BASE_OPTIONS],
    ids=str,
)
def test_every_combination_of_rules(fused, agreement, options):
    others = [rule for rule in RULES if rule not in ("unit", "cosine")]
    for chosen in itertools.product([False, True], repeat=len(others)):
        rules = (*agreement, *itertools.compress(others, chosen))
        for r in (1, 3):
            fused.verify_case(Case((2, 11, 3, 4), r, scale=1, options=(*options, *rules)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("D", [1, 5, 16, 32])
def test_cosine_in_every_layout(fused, layout, dtype, D):
    options = ("cosine", "query", "mask")
    fused.verify_case(Case((2, 37, 3, D), dtype=dtype, layout=layout, options=options))


@pytest.mark.parametrize("scale", [0, -1.5, 20])
@pytest.mark.parametrize("options", [("query",), ("cosine", "replace", "logits")], ids=str)
def test_any_scale(kernel, scale, options):
    case = Case(SHAPE, scale=0.1, options=options)
    kernel.verify(case.tensors(), **case.keywords() | {"scale": scale})


@pytest.mark.parametrize("detach", [(), ("detach",)], ids=["attached", "detached"])
@pytest.mark.parametrize("rules", [("query",), RULES], ids=["query", "rules"])
@pytest.mark.parametrize("wanted", ["u_hat", "bias", "logits", "query"])
def test_one_gradient_alone(kernel, wanted, rules, detach):
    case = Case(SHAPE, options=("bias", "logits", *rules, *detach))
    tensors = case.tensors(kernel.device)
    expected = check.Expected(tensors, **case.keywords())
    grad_v = tensors.pop("grad_v")
    tensors[wanted].requires_grad_()
    kernel.route(**tensors, **case.keywords()).backward(grad_v)
    assert max(expected.shares({f"grad_{wanted}": tensors[wanted].grad}).values()) <= 1


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_the_query_may_have_the_dtype_of_half_votes(kernel, dtype):
    case = Case(SHAPE, dtype=dtype, options=("query",))
    kernel.verify({name: x.to(dtype) for name, x in case.tensors().items()}, **case.keywords())


def test_fused_steps_make_up_the_default_rule(kernel):
    tensors = Case(SHAPE, dtype=torch.float64).tensors(kernel.device)
    u_hat = tensors["u_hat"].requires_grad_()
    query = torch.zeros_like(tensors["grad_v"])
    for _ in range(3):
        v = squash(kernel.route(u_hat, 1, query=query, squash=False))
        query = query + v
    found = [
        (y, torch.autograd.grad(y, u_hat, tensors["grad_v"])) for y in (v, kernel.route(u_hat))
    ]
    assert_close(*found)


@either_axis
def test_replaced_logits_keep_closed_routes_closed_and_forget_the_rest(kernel, axis):
    case = Case(SHAPE, options=(*axis, "replace", "logits", "mask", "couplings"))
    tensors = case.tensors()
    tensors["logits"][0] = -math.inf
    closed = tensors["logits"].isinf() | ~tensors["mask"][..., None]
    tensors["logits"][:, :, 1] -= 1e4
    results = kernel.verify(tensors, **case.keywords())
    assert torch.equal(results["c"] == 0, closed)
    assert not results["grad_logits"][closed].any()


@by_direction
@either_axis
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zero_votes_give_zero_values_and_gradients(kernel, agreement, axis, dtype):
    case = Case(SHAPE, dtype=dtype, scale=0, options=(agreement, *axis, "bias", "logits", "query"))
    results = kernel.run(case.tensors(), **case.keywords())
    assert [name for name, y in results.items() if y.any()] == []


@by_direction
@either_axis
def test_zero_votes_and_sums_beside_others(kernel, agreement, axis):
    case = Case(SHAPE, options=(agreement, *axis, "query", "unsquashed", "couplings"))
    tensors = case.tensors()
    tensors["u_hat"][:, ::3] = tensors["u_hat"][:, :, 2] = 0
    assert not kernel.verify(tensors, **case.keywords())["v"][:, 2].any()


@every_agreement
@either_axis
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_votes_of_any_magnitude(kernel, agreement, axis, dtype):
    others = [(), ("scaled", "replace", "unsquashed", "query", "bias", "logits", "leaky")]
    for power, options in itertools.product(range(-30, 31, 10), others):
        options = (*agreement, *axis, *options)
        case = Case((2, 9, 3, 4), dtype=dtype, scale=10.0**power, options=options)
        assert_finite(kernel.run(case.tensors(), **case.keywords()))


@either_axis
@pytest.mark.parametrize("power", [-100, -70, 70, 100])
def test_cosine_does_not_see_the_size_of_the_votes(kernel, axis, power):
    case = Case(SHAPE, options=(*axis, "cosine", "query", "unsquashed"))
    tensors = case.tensors()
    expected = check.Expected(tensors, **case.keywords())
    results = kernel.run(tensors | {"u_hat": tensors["u_hat"] * 2.0**power}, **case.keywords())
    for name in ("v", "grad_query"):
        results[name] *= 2.0**-power
    assert max(expected.shares(results).values()) <= 1


@either_axis
def test_cosine_with_huge_and_tiny_votes_in_one_sample(kernel, axis):
    case = Case(SHAPE, r=1, options=(*axis, "cosine", "query", "couplings"))
    tensors = case.tensors()
    tensors["u_hat"] *= torch.logspace(-30, 30, SHAPE[1]).view(-1, 1, 1)
    kernel.verify(tensors, **case.keywords())


@every_agreement
@either_axis
@pytest.mark.parametrize("padding", [1e30, math.inf, math.nan])
def test_padding_changes_no_bit(kernel, agreement, axis, padding):
    case = Case(SHAPE, options=(*agreement, *axis, *TENSORS, "replace", "query", "couplings"))
    tensors, results = case.tensors(), []
    for value in (0, padding):
        for name in ("u_hat", "logits"):
            tensors[name][~tensors["mask"]] = value
        results.append(kernel.run(tensors, **case.keywords()))
    assert_finite(results[1])
    assert_same_bits(*results)


@every_agreement
@pytest.mark.parametrize("name", ["u_hat", "query"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_shows_in_its_sample_alone(kernel, agreement, name, bad):
    case = Case(SHAPE, options=(*agreement, "replace", "query", "unsquashed"))
    tensors = case.tensors()
    clean = kernel.run(tensors, **case.keywords())
    tensors[name][1, 2, 3] = bad
    results = kernel.run(tensors, **case.keywords())
    assert results["v"][1].isnan().any()
    assert_same_bits(*({n: y[::2] for n, y in found.items()} for found in (results, clean)))


@either_axis
@pytest.mark.parametrize("small", [0, 1])
def test_sizes_of_zero_and_one(kernel, axis, small):
    for shape in itertools.product(*((small, size) for size in (2, 6, 3, 4))):
        kernel.verify_case(Case(shape, options=(*axis, *TENSORS, *RULES, "couplings")))
