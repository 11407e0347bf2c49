"""The reference and squash against their formulas, written out one capsule at a time."""

import itertools
import math

import pytest
import torch

from capsroute import check, squash


def naive_routing(u, bias, logits, mask, query, r, softmax_over, leaky, detach, **rule):
    """Route one sample. Closed routes and masked inputs never enter the table of logits."""
    I, J, _ = u.shape
    pairs = itertools.product(range(I), range(J))
    b = {(i, j): logits[i, j] for i, j in pairs if mask[i] and logits[i, j] > -math.inf}
    shared = 0 if softmax_over == "outputs" else 1

    def agree(i, j, q):
        k = u[i, j].detach() if detach else u[i, j]
        return rule["scale"] * (k / k.norm() if rule["agreement"] == "cosine" else k) @ q[j]

    b = {route: b[route] + agree(*route, query) for route in b}
    for t in range(1, r + 1):
        votes = u.detach() if detach and t < r else u
        c = {
            route: b[route].exp()
            / (int(leaky) + sum(b[rival].exp() for rival in b if rival[shared] == route[shared]))
            for route in b
        }
        s = [
            bias[j] + sum(c[i, j] * votes[i, j] for i in range(I) if (i, j) in c) for j in range(J)
        ]
        v = [x.norm() ** 2 / (1 + x.norm() ** 2) * x / x.norm() for x in s]
        q = v if rule["agreement"] == "squash" else [x / x.norm() for x in s]
        b = {route: rule["accumulate"] * b[route] + agree(*route, q) for route in b}
    couplings = [c.get(route, u.new_zeros(())) for route in itertools.product(range(I), range(J))]
    return torch.stack(v if rule["squash"] else s), torch.stack(couplings).view(I, J)


@pytest.mark.parametrize("r", [1, 2, 4])
@pytest.mark.parametrize("given", [(), ("bias", "logits", "mask")], ids=["bare", "tensors"])
@pytest.mark.parametrize("softmax_over", ["outputs", "inputs"])
@pytest.mark.parametrize("leaky", [False, True])
@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("rules", [(), *((rule,) for rule in check.RULES), check.RULES], ids=str)
def test_reference_equals_a_naive_loop(r, given, softmax_over, leaky, detach, rules):
    B, I, J, D = shape = (2, 5, 3, 4)
    case = check.Case(shape, r, torch.float64, options=(*given, *rules, "couplings"))
    tensors = case.tensors()
    keywords = case.keywords() | {"softmax_over": softmax_over, "leaky": leaky, "detach": detach}
    results = check.run(tensors, backend="reference", **keywords)

    u = tensors["u_hat"].requires_grad_()
    bias = tensors.get("bias", u.new_zeros(J, D)).requires_grad_()
    logits = tensors.get("logits", u.new_zeros(B, I, J)).requires_grad_()
    mask = tensors.get("mask", torch.ones(B, I))
    query = tensors.get("query", u.new_zeros(B, J, D)).requires_grad_()
    samples = [
        naive_routing(u[k], bias, logits[k], mask[k], query[k], **keywords) for k in range(B)
    ]
    v, c = map(torch.stack, zip(*samples, strict=True))
    torch.autograd.backward([v, c], [tensors["grad_v"], tensors["grad_c"]])

    naive = {"v": v, "c": c, "grad_u_hat": u.grad, "grad_bias": bias.grad}
    naive |= {"grad_logits": logits.grad, "grad_query": query.grad}
    torch.testing.assert_close(results, {n: naive[n] for n in results}, rtol=1e-10, atol=1e-13)


def test_squash_of_a_known_vector():
    torch.testing.assert_close(squash(torch.tensor([3.0, -4.0])), torch.tensor([15.0, -20.0]) / 26)


@pytest.mark.parametrize("scale", [1e-15, 1e-6, 1e-3, 1, 1e3, 1e20, 1e30])
@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_squash_has_no_epsilon_and_does_not_overflow(scale, dim):
    generator = torch.Generator().manual_seed(0)
    s, upstream = torch.randn(2, 3, 4, 5, generator=generator)
    s = (s * scale).requires_grad_()
    wide = s.detach().double().requires_grad_()
    length = wide.norm(dim=dim, keepdim=True)
    v, exact = squash(s, dim), wide * length / (1 + length**2)
    v.backward(upstream)
    exact.backward(upstream.double())
    assert (v - exact).norm() <= 1e-6 * exact.norm()
    assert (s.grad - wide.grad).norm() <= 1e-6 * wide.grad.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_squash_at_zero(dtype):
    s = torch.zeros(2, 3, dtype=dtype, requires_grad=True)
    v = squash(s)
    (grad,) = torch.autograd.grad(v.sum(), s, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), s)
    assert v.dtype == dtype
    assert not v.any()
    assert not grad.any()
    assert second.isfinite().all()


def test_squash_takes_the_whole_range_of_float16():
    v = squash(torch.full((4,), 65504, dtype=torch.float16))
    assert v.tolist() == [0.5] * 4


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_squash_of_nothing(shape):
    assert squash(torch.empty(shape)).shape == shape


@pytest.mark.parametrize("s", [torch.ones(3, dtype=torch.int64), [1.0, 2.0]])
def test_squash_rejects_what_is_not_a_float_tensor(s):
    with pytest.raises(TypeError, match="s must be a floating-point tensor"):
        squash(s)
