"""Zeros, extremes, padding, NaN, and empty and huge sizes, on every backend."""

import itertools
import math

import pytest
import torch

from capsroute import check, dynamic_routing, squash
from capsroute.check import Case

SHAPE = (3, 19, 5, 8)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)
either_axis = pytest.mark.parametrize("axis", [(), ("inputs",)], ids=["outputs", "inputs"])
leaky_or_not = pytest.mark.parametrize("leak", [(), ("leaky",)], ids=["tight", "leaky"])


def assert_finite(results):
    assert [name for name, y in results.items() if not y.isfinite().all()] == []


def assert_same_samples(results, others, samples):
    for name in results.keys() - {"grad_bias"}:
        assert torch.equal(results[name][samples], others[name][samples]), name


@every_dtype
@either_axis
def test_zero_votes_give_zero_values_and_gradients(kernel, dtype, axis):
    case = Case(SHAPE, dtype=dtype, scale=0, options=(*axis, "bias", "logits"))
    results = kernel.run(case.tensors(), **case.keywords())
    assert [name for name, y in results.items() if y.any()] == []


def test_votes_that_cancel_give_zero_beside_others_that_do_not(kernel):
    tensors = Case((2, 2, 4, 8)).tensors()
    tensors["u_hat"][:, 1, 2] = -tensors["u_hat"][:, 0, 2]
    results = kernel.verify(tensors, r=1)
    assert not results["v"][:, 2].any()
    assert not results["grad_u_hat"][:, :, 2].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@either_axis
def test_votes_of_any_magnitude(kernel, dtype, axis):
    for power, options in itertools.product(range(-30, 31, 5), [(), ("bias", "logits", "leaky")]):
        case = Case((2, 9, 3, 4), dtype=dtype, scale=10.0**power, options=(*axis, *options))
        assert_finite(kernel.run(case.tensors(), **case.keywords()))
        # One iteration is well conditioned at every scale, so the values can be judged too.
        kernel.verify(case.tensors(), **{**case.keywords(), "r": 1})


@either_axis
@pytest.mark.parametrize("largest", [2**-24, 2**-14, 65504])
def test_the_whole_range_of_float16(kernel, axis, largest):
    case = Case(SHAPE, scale=1, options=axis)
    tensors = case.tensors()
    tensors["u_hat"] = tensors["u_hat"].clamp(-1, 1) * largest
    tensors = {name: x.half() for name, x in tensors.items()}
    assert_finite(kernel.run(tensors, **case.keywords()))
    kernel.verify(tensors, **{**case.keywords(), "r": 1})


@either_axis
@leaky_or_not
@pytest.mark.parametrize("padding", [0, 1e30, math.inf, math.nan])
def test_a_masked_input_is_as_if_absent(kernel, axis, leak, padding):
    case = Case(SHAPE, options=(*axis, *leak, "bias", "logits", "couplings"))
    whole = case.tensors()
    kept = torch.arange(SHAPE[1]) % 3 != 0
    per_input = ("u_hat", "logits", "grad_c")
    expected = check.Expected(
        {name: x[:, kept] if name in per_input else x for name, x in whole.items()},
        **case.keywords(),
    )
    for name in per_input:
        whole[name][:, ~kept] = padding

    results = kernel.run({**whole, "mask": kept.expand(SHAPE[:2])}, **case.keywords())

    for name in ("c", "grad_u_hat", "grad_logits"):
        assert not results[name][:, ~kept].any(), name
        results[name] = results[name][:, kept]
    assert max(expected.shares(results).values()) <= 1


@either_axis
@leaky_or_not
@pytest.mark.parametrize("closed_by", ["mask", "logits"])
def test_with_every_route_closed_only_the_bias_remains(kernel, axis, leak, closed_by):
    case = Case(SHAPE, options=(*axis, *leak, closed_by, "bias", "couplings"))
    tensors = case.tensors()
    tensors[closed_by][1] = False if closed_by == "mask" else -math.inf
    results = kernel.verify(tensors, **case.keywords())
    torch.testing.assert_close(results["v"][1], squash(tensors["bias"]))
    assert not results["c"][1].any()
    assert not results["grad_u_hat"][1].any()


@either_axis
@leaky_or_not
def test_one_input_and_one_output_with_every_route_closed(kernel, axis, leak):
    case = Case(SHAPE, options=(*axis, *leak, "logits", "couplings"))
    tensors = case.tensors()
    tensors["logits"][:, 4] = tensors["logits"][:, :, 2] = -math.inf
    results = kernel.verify(tensors, **case.keywords())
    closed = tensors["logits"].isinf()
    assert not results["v"][:, 2].any()
    for name in ("c", "grad_u_hat", "grad_logits"):
        assert not results[name][closed].any(), name


@every_dtype
@either_axis
@pytest.mark.parametrize("r", [1, 3])
def test_a_bad_vote_shows_in_its_sample_alone(kernel, dtype, axis, r):
    case = Case(SHAPE, r=r, dtype=dtype, options=(*axis, "couplings"))
    clean = kernel.run(case.tensors(), **case.keywords())
    for bad, place in [
        (math.nan, (1, 0, 0, 0)),
        (math.inf, (1, 18, 4, 7)),
        (-math.inf, (1, 9, 2, 3)),
    ]:
        tensors = case.tensors()
        tensors["u_hat"][place] = bad
        results = kernel.run(tensors, **case.keywords())
        assert not results["v"][1].isfinite().all()
        assert not results["grad_u_hat"][1].isfinite().all()
        assert_same_samples(results, clean, [0, 2])


@either_axis
@leaky_or_not
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("rivals", [0, -math.inf], ids=["open", "closed"])
def test_a_bad_logit_shows_in_its_sample_alone(kernel, axis, leak, bad, rivals):
    case = Case(SHAPE, options=(*axis, *leak, "logits"))
    tensors = case.tensors()
    clean = kernel.run(tensors, **case.keywords())
    tensors["logits"][1] = rivals
    tensors["logits"][1, 7, 3] = bad
    results = kernel.run(tensors, **case.keywords())
    assert results["v"][1].isnan().any()
    assert_same_samples(results, clean, [0, 2])


@either_axis
def test_a_sample_does_not_depend_on_its_batch_mates(kernel, axis):
    case = Case((9, 7, 3, 4), options=(*axis, "logits", "mask", "couplings"))
    tensors = case.tensors()
    others = Case(case.shape, scale=1e25, options=case.options, seed=1).tensors()
    for name, x in others.items():
        x[4] = tensors[name][4]
    assert_same_samples(
        kernel.run(tensors, **case.keywords()), kernel.run(others, **case.keywords()), 4
    )


@either_axis
@pytest.mark.parametrize("options", [(), ("bias", "logits", "mask", "leaky")], ids=["plain", "all"])
def test_sizes_of_one(kernel, axis, options):
    for shape in itertools.product((1, 2), (1, 6), (1, 3), (1, 4)):
        kernel.verify_case(Case(shape, options=(*axis, *options, "couplings")))


@either_axis
@pytest.mark.parametrize("options", [(), ("bias", "logits", "mask", "leaky")], ids=["plain", "all"])
def test_sizes_of_zero(kernel, axis, options):
    for shape in itertools.product((0, 2), (0, 6), (0, 3), (0, 4)):
        B, I, J, D = shape
        case = Case(shape, options=(*axis, *options, "couplings"))
        tensors = case.tensors()
        results = kernel.verify(tensors, **case.keywords())
        assert results["v"].shape == (B, J, D)
        assert results["c"].shape == (B, I, J)
        assert results["grad_u_hat"].shape == shape
        if I == 0:
            bias = tensors.get("bias", torch.zeros(J, D))
            torch.testing.assert_close(results["v"], squash(bias).expand(B, J, D))


@every_dtype
@pytest.mark.parametrize("layout", ["offset", "sliced", "shared", "repeated"])
def test_odd_offsets_and_zero_strides(kernel, dtype, layout):
    kernel.verify_case(Case((2, 19, 10, 16), dtype=dtype, layout=layout))


def test_one_vote_broadcast_to_every_place(kernel):
    tensors = Case(SHAPE).tensors()
    tensors["u_hat"] = torch.tensor(0.1, device=kernel.device).expand(SHAPE)
    kernel.verify(tensors)


# The emulator fills the gaps between votes, which otherwise take no memory on the CPU.
@pytest.mark.parametrize(
    "fused",
    [
        "cpu",
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
@pytest.mark.parametrize("axis", range(3), ids=["B", "I", "J"])
def test_offsets_past_two_to_the_31(fused, axis):
    tensors = Case((3, 3, 3, 8), dtype=torch.bfloat16).tensors(fused.device)
    strides = list(tensors["u_hat"].stride())
    strides[axis] = 2**30 + 80
    spread = torch.empty_strided((3, 3, 3, 8), strides, dtype=torch.bfloat16, device=fused.device)
    fused.verify({**tensors, "u_hat": spread.copy_(tensors["u_hat"])})


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(device):
    """Takes 9 GB. The batch repeats 7 samples, so an index that wraps finds the wrong one."""
    case = Case((7, 1024, 8, 16), dtype=torch.bfloat16, scale=0.1)
    tensors, copies = case.tensors(device), 2345
    u_hat = tensors["u_hat"].repeat(copies, 1, 1, 1).requires_grad_()
    assert u_hat[:-7].numel() > 2**31

    v = dynamic_routing(u_hat, backend="native")
    (grad,) = torch.autograd.grad(v, u_hat, tensors["grad_v"].repeat(copies, 1, 1))

    expected = check.Expected(tensors)
    for v_part, grad_part in zip(v.detach().split(7), grad.split(7), strict=True):
        assert max(expected.shares({"v": v_part, "grad_u_hat": grad_part}).values()) <= 1


@pytest.mark.parametrize("over", [(), ("inputs",)])
def test_an_infinite_gradient_on_a_closed_route_does_not_spread(kernel, over):
    case = Case((2, 20, 4, 16), options=("logits", "mask", "couplings", *over))
    tensors = case.tensors()
    closed = tensors["logits"].isinf() | ~tensors["mask"][..., None]
    tensors["grad_c"][closed] = torch.inf
    kernel.verify(tensors, **case.keywords())


@pytest.mark.parametrize("D", [2, 40])
def test_along_an_axis_a_long_vote_keeps_the_digits_of_its_gradient(fused, D):
    # This length times its inverse is not 1 in float32.
    length = 10496.0
    along = torch.eye(D, device=fused.device)[0].expand(20, 1, 1, D)
    for call in (lambda u: fused.route(u, r=1), squash):
        v = call(u_hat := (length * along).requires_grad_())
        (grad,) = torch.autograd.grad(v[..., 0].sum(), u_hat)
        slope = 2 * length / (1 + length**2) ** 2
        torch.testing.assert_close(grad, slope * along, rtol=1e-5, atol=0)
