"""The modules that work on maps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from capsroute import (
    CapsNet,
    CapsuleConv,
    CapsuleLinear,
    ConvCapsNet,
    Decoder,
    PrimaryCaps,
    SlimCapsuleConv,
    capsule_conv,
    spatial_routing,
)

each_kernel = pytest.mark.parametrize("kernel", [(3,), 3, (2, 3, 3)], ids=str)


def map_for(kernel, device="cpu"):
    return torch.randn(2, 3, 4, *[5] * (2 if kernel == 3 else len(kernel)), device=device)


@each_kernel
def test_capsule_conv_passes_on_its_arguments(seeded, device, kernel):
    layer = CapsuleConv(3, 4, 5, 6, kernel, 2, 1, 2, 4, bias=True, leaky=True, device=device)
    torch.nn.init.normal_(layer.bias)
    x, moves = map_for(kernel, device), dict(stride=2, padding=1, dilation=2)
    assert torch.equal(
        layer(x), capsule_conv(x, layer.weight, 4, bias=layer.bias, leaky=True, **moves)
    )


@each_kernel
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("share_weights", [False, True])
def test_slim_votes_are_a_convolution_of_each_type(
    seeded, device, kernel, transposed, share_weights
):
    kinds = dict(transposed=transposed, share_weights=share_weights, dtype=torch.float64)
    layer = SlimCapsuleConv(3, 4, 5, 6, kernel, 2, 1, agreement="cosine", device=device, **kinds)
    x = map_for(kernel, device).double().requires_grad_()
    convolve = getattr(F, f"conv{'_transpose' * transposed}{x.dim() - 3}d")
    votes = [convolve(x[:, t], layer.weight[t % len(layer.weight)], None, 2, 1) for t in range(3)]
    wanted = spatial_routing(torch.stack(votes, 1).unflatten(2, (5, 6)), agreement="cosine")
    results = [(v, torch.autograd.grad(v.sum(), [x, layer.weight])) for v in (layer(x), wanted)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: CapsuleConv(8, 8, 4, 16, 3, **options),
        lambda **options: SlimCapsuleConv(8, 8, 4, 16, 3, **options),
        lambda **options: SlimCapsuleConv(8, 8, 4, 16, 4, 2, 2, transposed=True, **options),
    ],
)
def test_first_sums_are_as_long_as_the_inputs(seeded, make):
    x = F.normalize(torch.randn(4, 8, 8, 9, 9), dim=2)
    assert 0.85 < make(r=1, squash=False)(x).norm(dim=2).mean() < 1.15


@pytest.mark.parametrize("kind", [CapsuleConv, SlimCapsuleConv])
def test_fx_and_export(seeded, kind):
    layer, x = kind(3, 4, 5, 6, 3, padding=1), map_for(3)
    for traced in (torch.fx.symbolic_trace(layer), torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(traced(x), layer(x))


@pytest.mark.parametrize("kind", [CapsuleConv, SlimCapsuleConv])
def test_a_bad_argument_is_named(kind):
    for name, value in dict(kernel_size=(1, 1, 1, 1), stride=0, padding=(1,), sofmax=1).items():
        with pytest.raises((TypeError, ValueError), match=name):
            kind(3, 4, 5, 6, **{"kernel_size": 3, name: value})
    with pytest.raises(ValueError, match=r"^x must be \[B, 3, 4, \*S\] with 2 sides"):
        kind(3, 4, 5, 6, 3)(torch.ones(3, 4, 5, 5))
    with pytest.raises(ValueError, match=r"^x has a side of 5"):
        kind(3, 4, 5, 6, 7)(torch.ones(2, 3, 4, 5, 5))


@pytest.mark.parametrize("kind", [CapsuleConv, SlimCapsuleConv])
def test_an_empty_side_gives_an_empty_map(kind):
    layer = kind(3, 4, 5, 6, 3)
    v = layer(torch.ones(2, 3, 4, 5, 0))
    v.sum().backward()
    assert v.shape == (2, 5, 6, 3, 0)
    assert not layer.weight.grad.any()


def test_a_primary_map_holds_the_flat_capsules(seeded):
    flat, on_map = (PrimaryCaps(3, 5, 4, 3, 2, padding=1, flatten=f) for f in (True, False))
    on_map.load_state_dict(flat.state_dict())
    x = torch.randn(2, 3, 7, 9)
    assert on_map(x).shape == (2, 5, 4, 4, 5)
    torch.testing.assert_close(on_map(x).permute(0, 1, 3, 4, 2).flatten(1, 3), flat(x))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (CapsuleLinear, (3, 4, 5, 6)),
        (CapsuleConv, (3, 4, 5, 6, 3)),
        (SlimCapsuleConv, (3, 4, 5, 6, 3)),
        (PrimaryCaps, ()),
        (Decoder, ()),
        (CapsNet, ()),
        (ConvCapsNet, (np.array([1, 8, 8]),)),
    ],
)
def test_modules_take_a_device_and_a_dtype(kind, sizes):
    made = kind(*sizes, device="meta", dtype=torch.float64)
    assert {(x.device.type, x.dtype) for x in made.parameters()} == {("meta", torch.float64)}
