"""The convolution's methods on a GPU against conv2d in float64."""

import copy

import pytest
import torch
from harness import assert_same_bits

from capsroute import CapsNet
from capsroute.layers.convolution import Convolution
from capsroute.ops import methods
from capsroute.ops.backend import BACKENDS
from capsroute.ops.precision import convolution_product, float32_precisions, precision_of

# The method; the input's shape; the output's channels, the kernel's size and the stride.
CASES = {
    "as MNIST": ("spectral", (3, 64, 20, 20), (32, 9, 2)),
    "one window": ("spectral", (1, 32, 9, 10), (64, 9, 2)),
    "stride 1": ("spectral", (2, 32, 7, 16), (32, 5, 1)),
    "an even kernel": ("spectral", (2, 32, 21, 5), (32, 4, 2)),
    "two rows of spectra": ("spectral", (2, 32, 3, 27), (32, 3, 2)),
    "the largest": ("spectral", (1, 32, 32, 31), (32, 9, 2)),
    "sections": ("spectral", (2, 32, 33, 40), (32, 10, 2)),
    "grey": ("patches", (5, 1, 28, 28), (24, 9, 1)),
    "colour": ("patches", (2, 3, 14, 17), (16, 4, 2)),
    "channels-first": ("channels-first", (2, 1, 14, 17), (5, 4, 3)),
}
two_methods = pytest.mark.parametrize("name", ["an even kernel", "colour"])


@pytest.fixture(autouse=True)
def _exact_and_poisoned():
    """No TF32, and NaN in every new tensor, so that an element which no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    with precision_of(torch.backends.cudnn.conv, "ieee"), methods.forced("spectral", "patches"):
        yield
    torch.use_deterministic_algorithms(False)


def make(name, device, layout=torch.channels_last):
    torch.manual_seed(0)
    _, shape, sizes = CASES[name]
    layer = Convolution(shape[1], *sizes).to(device)
    return layer, torch.randn(shape).to(device).to(memory_format=layout).requires_grad_()


def results(layer, x, upstream=None):
    y = layer(x)
    if upstream is None:
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    leaves = [t for t in (x, *layer.parameters()) if t.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream.to(y))]


def exact(layer, x, upstream=None):
    return results(copy.deepcopy(layer).double(), x.double(), upstream)


def assert_near(found, expected, share=3e-6):
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=share * want.abs().max().item())


@pytest.mark.parametrize("name", CASES)
def test_small_values_and_gradients(gpu, name):
    layer, x = make(name, gpu)
    with methods.forced(CASES[name][0]):
        assert layer.method(x) == CASES[name][0]
        assert_near(found := results(layer, x), exact(layer, x))
    assert found[0].is_contiguous(memory_format=torch.channels_last)


def test_any_layout(gpu):
    layer, x = make("an even kernel", gpu, torch.contiguous_format)
    for maps in (x, x.mT, x[:1].expand(3, -1, -1, -1)):
        assert_near(results(layer, maps), exact(layer, maps))
    assert layer(x).is_contiguous()
    layer.to(memory_format=torch.channels_last)
    assert_near(results(layer, x), exact(layer, x))


@two_methods
@pytest.mark.parametrize(
    "frozen", ["x", "weight", "weight bias", "x weight", pytest.param("", id="no bias")]
)
def test_only_some_gradients(gpu, name, frozen):
    layer, x = make(name, gpu)
    if not frozen:
        layer.bias = None
    for leaf in frozen.split():
        (x if leaf == "x" else getattr(layer, leaf)).requires_grad_(False)
    assert_near(results(layer, x), exact(layer, x))


@two_methods
def test_under_autocast_it_loses_little_more_than_conv2d(gpu, name):
    layer, x = make(name, gpu)
    expected = exact(layer, x)
    with torch.autocast(gpu, torch.bfloat16):
        assert layer.method(x) == CASES[name][0]
        ours = results(layer, x)
        with methods.forced():
            plain = results(layer, x)
    for got, theirs, want in zip(ours, plain, expected, strict=True):
        assert got.dtype == theirs.dtype
        assert (got - want).norm() <= 3 * (theirs - want).norm()


def test_float16_and_odd_channels_keep_conv2d(gpu):
    layer, x = make("as MNIST", gpu)
    with torch.autocast(gpu, torch.float16):
        assert layer.method(x) == "conv2d"
    assert Convolution(64, 48, 9, 2).to(gpu).method(x) == "conv2d"
    assert Convolution(64, 32, 9, 2, backend="reference").to(gpu).method(x) == "conv2d"


@two_methods
def test_second_derivatives_and_changes_in_place(gpu, name):
    def of_a_gradient_penalty(layer, x):
        leaves = [x, *layer.parameters()]
        grads = torch.autograd.grad(layer(x).mul_(2).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    layer, x = make(name, gpu)
    assert_near(
        of_a_gradient_penalty(layer, x),
        of_a_gradient_penalty(copy.deepcopy(layer).double(), x.double()),
    )


@pytest.mark.parametrize("poison", [1e6, -1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["x", "upstream"])
def test_a_bad_value_spoils_only_its_windows(gpu, poison, place):
    layer, x = make("an even kernel", gpu)
    given = {"x": x.detach(), "upstream": torch.randn(2, 32, 9, 1, device=gpu)}
    given[place][1, 7, 0, 0] = poison
    x, upstream = given["x"].requires_grad_(), given["upstream"]
    # On the CPU, since cuDNN does not promise where NaN spreads.
    expected = exact(copy.deepcopy(layer).cpu(), x.cpu(), upstream)
    for got, want in zip([y.cpu() for y in results(layer, x, upstream)], expected, strict=True):
        moderate = want.abs() < 100
        assert moderate.float().mean() > 0.8
        torch.testing.assert_close(got[moderate].double(), want[moderate], rtol=0, atol=1e-4)
        assert torch.equal(got.isfinite(), want.isfinite())
        huge = want.isfinite() & ~moderate
        torch.testing.assert_close(got[huge].double(), want[huge], rtol=1e-4, atol=0)


def test_only_unsafe_samples_are_flagged(gpu):
    maps = torch.randn(6, 32, 6, 7, device=gpu)
    maps[1] *= 1e4  # large, but alike
    maps[2, :, :3, :3] = 0  # unlike, but small
    maps[3, :, :2, :2] *= 1e4
    maps[4, 5, 5, 6] = torch.nan
    flags, gains = torch.empty(6, dtype=torch.bool, device=gpu), torch.ones(40, device=gpu)
    BACKENDS[gpu].operators["flag_outliers"](
        maps, gains, 3, 1, 8, 20, torch.arange(6, device=gpu) == 5, flags
    )
    assert flags.tolist() == [False, False, False, True, True, True]


def test_an_unread_row_is_ignored_and_gets_no_gradient(gpu):
    layer, x = make("as MNIST", gpu)
    spoilt = x.detach().clone()
    spoilt[1, :, -1] = spoilt[2, :, :, -1] = torch.nan
    found = results(layer, spoilt.requires_grad_())
    assert_same_bits(found, results(layer, x))
    assert not found[1][:, :, -1].any()
    assert not found[1][..., -1].any()


@pytest.mark.parametrize("convolutions", ["tf32", "ieee"])
@pytest.mark.parametrize("products", ["tf32", "ieee"])
def test_the_product_follows_the_convolutions_setting(monkeypatch, convolutions, products):
    monkeypatch.setattr(torch, "matmul", lambda *_, out: float32_precisions()[1])
    with (
        precision_of(torch.backends.cudnn.conv, convolutions),
        precision_of(torch.backends.cuda.matmul, products),
    ):
        assert convolution_product(torch.ones(1, 1), torch.ones(1, 1)) == convolutions
        assert float32_precisions() == (convolutions, products)


@pytest.mark.gpu
def test_with_tf32_it_loses_little_more_than_cudnn():
    torch.manual_seed(0)
    layer = Convolution(256, 256, 9, 2).cuda()
    x = torch.randn(128, 20, 20, 256, device="cuda").permute(0, 3, 1, 2).requires_grad_()
    with precision_of(torch.backends.cudnn.conv, "tf32"):
        found = results(layer, x)
    for got, want in zip(found, exact(layer, x), strict=True):
        assert (got - want).norm() <= 6e-4 * want.norm()
    # Where the card has TF32, the product did use it.
    lost = (found[0] - exact(layer, x)[0]).norm() / found[0].norm()
    assert (lost > 1e-5) == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.gpu
def test_a_compiled_capsnet_keeps_the_methods():
    torch.manual_seed(0)
    model, images = CapsNet().cuda(), torch.rand(8, 1, 28, 28, device="cuda")
    with methods.forced("patches", "spectral", "kernel"):
        lengths = [
            f(images).lengths
            for f in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
        ]
        leaves = [*model.features.parameters(), *model.primary.parameters()]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), leaves)) for y in lengths))
