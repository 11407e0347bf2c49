"""The kernels of squash and of the margin loss. test_reference.py holds squash to its formula."""

import itertools
import math

import pytest
import torch
from harness import assert_same_bits, operators_run
from torch.testing import assert_close

from capsroute import MarginLoss, squash
from capsroute.check import SquashCase
from capsroute.ops import reference
from capsroute.ops.backend import BACKENDS, OPERATORS

pytestmark = pytest.mark.usefixtures("seeded")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def both_ways(function, s, dim, upstream):
    v = function(s := s.detach().requires_grad_(), dim)
    return v.detach(), torch.autograd.grad(v, s, upstream.to(v))[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2,), 0),
        ((7, 43, 8), -1),
        ((300, 3), 1),
        ((3, 5, 279), 1),
        ((4, 2, 255), 2),
        ((130, 3), 0),
        ((2, 3, 2, 4, 3, 5), -3),
    ],
    ids=str,
)
def test_any_axis_dtype_and_length(fused, shape, dim, dtype):
    shares = SquashCase(shape, dim, dtype).errors(fused.device)
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("dim", range(4))
def test_any_strides(fused, dim):
    base, upstream = torch.randn(2, 4, 19, 6, 10, device=fused.device)
    layouts = [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.repeat(1, 1, 2, 2)[:, :, 1::2, 3:13],
        lambda x: x[:1, :, :, :1].expand(x.shape),
    ]
    for first, second in itertools.product(layouts, repeat=2):
        given = first(base), dim, second(upstream)
        found = both_ways(squash, *given)
        assert_close(found, both_ways(reference.squash, *given))
        assert found[0].stride() == torch.empty_like(given[0]).stride()


def test_along_an_axis_the_gradient_keeps_its_digits(fused):
    s = torch.tensor([[0, 0, 0], [0, 3e4, 0], [1e-3, 0, 0]], device=fused.device)
    found = both_ways(squash, s, 1, s.sign())[1]
    assert_close(
        found, both_ways(reference.squash, s.double(), 1, s.sign())[1].float(), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30, 0])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_bad_vector_changes_no_bit_of_another(fused, poison, dim):
    s, upstream = torch.randn(2, 24, 24, device=fused.device)
    spoilt = s.clone()
    spoilt.select(1 - dim, 0).fill_(poison)
    found, clean = (both_ways(squash, x, dim, upstream) for x in (spoilt, s))
    assert_same_bits(*([y.narrow(1 - dim, 1, 23) for y in ys] for ys in (found, clean)))
    assert found[0].isnan().any() != math.isfinite(poison)


def test_threads_change_no_bit(set_threads):
    s, upstream = torch.randn(2, 50, 300, 12)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append([both_ways(squash, s, dim, upstream) for dim in range(3)])
    assert_same_bits(*results)


def test_it_runs_the_kernel_compiled_or_not(device):
    s, upstream = torch.randn(2, 5, 6, 7, device=device)
    for function in (
        squash,
        torch.compile(squash, fullgraph=True, dynamic=True, backend="aot_eager"),
    ):
        both_ways(function, s.mT, 1, upstream.mT)
        with operators_run() as counts:
            found = both_ways(function, s.mT, 1, upstream.mT)
        assert counts == {"capsroute::squash": 1, "capsroute::squash_backward": 1}
        assert_close(found, both_ways(reference.squash, s.mT, 1, upstream.mT))


def test_higher_derivatives_and_opcheck(device):
    s = torch.randn(3, 4, dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(
        squash, s.clone().requires_grad_(), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(squash, s.clone().requires_grad_())
    torch.library.opcheck(OPERATORS["squash"], (1, True, s.mT, False))
    torch.library.opcheck(OPERATORS["squash_backward"], (0, False, s.mT, s.mT, True))


def test_the_operators_refuse_what_they_would_misread(fused):
    operators, s = BACKENDS[fused.device].operators, torch.ones(2, 3, device=fused.device)
    for dim, bad in [(2, s), (-1, s), (0, s[:0]), (0, s.long()), (0, s.view(1, 1, 1, 1, 2, 3))]:
        with pytest.raises(RuntimeError):
            operators["squash"](dim, False, bad, False)
    for bad in (s[:1], s.double(), None):
        with pytest.raises(RuntimeError, match="grad_v"):
            operators["squash_backward"](0, False, s, bad, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 10, 16), (3, 5, 131)], ids=str)
@pytest.mark.parametrize("soft", [False, True], ids=["indices", "soft labels"])
def test_margin_loss(gpu, monkeypatch, dtype, shape, soft):
    capsules = (torch.randn(shape) * torch.rand(*shape[:2], 1) * 1.5 / shape[2] ** 0.5).to(
        gpu, dtype
    )
    capsules[-1, 1:2] = 0
    labels = (torch.rand(shape[:2]) if soft else torch.randint(shape[1], shape[:1])).to(gpu)

    def loss_and_gradient(x):
        loss = MarginLoss(0.8, 0.2, 0.3)(x := x.detach().requires_grad_(), labels)
        return loss.detach(), torch.autograd.grad(3 * loss, x)[0]

    loss, grad = loss_and_gradient(capsules.double())
    monkeypatch.setattr("capsroute.ops.margin._plain", None)
    assert_close(loss_and_gradient(capsules), (loss.float(), grad.to(dtype)))


def test_the_margin_loss_keeps_nan_and_teaches_soft_labels(gpu):
    capsules, labels = torch.rand(2, 3, 4, device=gpu), torch.rand(2, 3, device=gpu)
    assert torch.autograd.grad(MarginLoss()(capsules, labels.requires_grad_()), labels)[0].any()
    capsules[1, 2, 3] = math.nan
    assert MarginLoss()(capsules, labels.detach()).isnan()
