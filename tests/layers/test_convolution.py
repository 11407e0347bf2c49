"""Each way of convolving against conv2d in float64, and when each is taken."""

import copy
import io

import pytest
import torch
from harness import assert_same_bits
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from capsroute import CapsNet
from capsroute.layers.convolution import Convolution, fourier, kernels, outliers, patches, spectral
from capsroute.ops.backend import CPU

pytestmark = pytest.mark.skipif(
    bool(CPU.missing) or not kernels.are_fast(), reason="needs the CPU module and AVX2"
)

# The method; the input's shape; the output's channels, the kernel's size and the stride.
CASES = [
    ("spectral", (7, 80, 20, 20), (48, 9, 2)),
    ("spectral", (2, 16, 24, 13), (80, 9, 2)),
    ("spectral", (1, 16, 9, 10), (16, 9, 2)),
    ("spectral", (3, 32, 11, 16), (32, 5, 1)),
    ("spectral", (2, 16, 17, 21), (16, 4, 3)),
    ("spectral", (2, 16, 2, 5), (16, 2, 2)),
    ("spectral", (2, 16, 32, 31), (16, 9, 2)),
    ("spectral", (2, 16, 36, 63), (16, 9, 2)),
    ("patches", (19, 1, 28, 28), (80, 9, 1)),
    ("patches", (2, 3, 14, 17), (16, 4, 2)),
    ("patches", (1, 2, 3, 3), (16, 3, 1)),
]
both_methods = pytest.mark.parametrize("case", [CASES[3], CASES[9]], ids=lambda case: case[0])


@pytest.fixture
def free(monkeypatch):
    """Let small inputs take the faster ways."""
    monkeypatch.setattr(spectral, "cost", lambda *_: 0)
    monkeypatch.setattr(patches, "wins", lambda B, C, *_: C <= 4)


def make(case):
    torch.manual_seed(0)
    method, shape, sizes = case
    layer, x = Convolution(shape[1], *sizes), torch.randn(shape)
    if method == "patches":
        x = x.to(memory_format=torch.channels_last)
    assert layer.method(x.requires_grad_()) == method
    return layer, x


def results(layer, x, call=None):
    y = (layer if call is None else call)(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    leaves = [t for t in (x, *layer.parameters()) if t.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, upstream)]


def assert_exact(layer, x, compute=results):
    """Within a few roundings of float32, against the largest of each result."""
    expected = compute(copy.deepcopy(layer).double(), x.double())
    for got, want in zip(compute(layer, x), expected, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=3e-6 * want.abs().max().item())


@pytest.fixture(params=["avx2", "avx512"])
def instruction_set(request):
    if request.param not in CPU.module.instruction_sets():
        pytest.skip(f"needs {request.param}")
    with CPU.paths()[request.param]():
        yield


@pytest.mark.parametrize("shape", [(1, 256, 20, 20), (3, 256, 15, 20), (4, 256, 11, 12)])
def test_inference_on_a_few_images(shape, instruction_set):
    with torch.no_grad():
        layer, x = make(("streamed", shape, (256, 9, 2)))
        assert_exact(layer, x, lambda layer, x: [layer(x)])
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert layer.method(x) == "conv2d"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(free, case, instruction_set):
    assert_exact(*make(case))


@both_methods
def test_any_layout(free, case):
    layer, x = make(case)
    assert_exact(layer, x.mT)
    assert_exact(layer, x[:1].expand(3, -1, -1, -1))
    layer.to(memory_format=torch.channels_last)
    assert_exact(layer, x.contiguous(memory_format=torch.channels_last))


@both_methods
@pytest.mark.parametrize("frozen", ["x", "weight", "bias", "weight bias", "x weight"])
def test_only_some_gradients(free, case, frozen):
    layer, x = make(case)
    for name in frozen.split():
        (x if name == "x" else getattr(layer, name)).requires_grad_(False)
    assert_exact(layer, x)


@both_methods
def test_without_a_bias(free, case):
    layer, x = make(case)
    layer.bias = None
    assert_exact(layer, x)


@both_methods
def test_second_derivatives(free, case):
    def of_a_gradient_penalty(layer, x):
        leaves = [x, *layer.parameters()]
        grads = torch.autograd.grad(layer(x).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    assert_exact(*make(case), of_a_gradient_penalty)


@both_methods
def test_batched_gradients(free, case):
    def two_at_once(layer, x):
        y = layer(x)
        upstream = torch.stack([y.detach(), torch.ones_like(y)])
        return torch.autograd.grad(y, [x, layer.weight], upstream, is_grads_batched=True)

    assert_exact(*make(case), two_at_once)


@both_methods
def test_results_do_not_depend_on_the_threads(free, case, set_threads):
    layer, x = make(case)
    x.requires_grad_(case[0] == "spectral")
    expected = results(layer, x)
    set_threads(torch.get_num_threads() + 3)
    assert all(map(torch.equal, results(layer, x)[:-1], expected))


def test_a_nan_stays_in_its_sample_and_an_unread_row_is_ignored(free):
    layer, x = make(CASES[0])
    spoilt = x.detach().clone()
    spoilt[0, 0, 0, 0] = spoilt[1, :, -1] = spoilt[2, :, :, -1] = torch.nan
    assert layer(spoilt)[0, :, 0, 0].isnan().all()
    assert torch.equal(layer(spoilt)[1:], layer(x)[1:])


@pytest.mark.parametrize("poison", [1e3, 1e6, -1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["x", "upstream"])
@pytest.mark.parametrize("side", [20, 42])
def test_one_bad_value_spoils_only_what_depends_on_it(free, poison, place, side):
    layer, x = make(("spectral", (3, 256, side, side), (256, 9, 2)))
    x = x.detach().relu()
    given = {"x": x, "upstream": torch.randn(3, 256, (side - 7) // 2, (side - 7) // 2)}

    def both_ways(convolve, x, upstream):
        y = convolve(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, [x, layer.weight], upstream)

    def conv2d(x):
        return nn.functional.conv2d(x, layer.weight, layer.bias, 2)

    clean = both_ways(conv2d, **given)
    given[place][1, 7, 0, 1] = poison
    pairs = zip(both_ways(layer, **given), both_ways(conv2d, **given), clean, strict=True)
    for got, expected, unspoilt in pairs:
        unseen = expected == unspoilt
        assert unseen.float().mean() > 0.9
        scale = max(1, unspoilt.std().item())
        torch.testing.assert_close(got[unseen], expected[unseen], rtol=0, atol=1e-4 * scale)
        assert torch.equal(got.isfinite(), expected.isfinite())


@pytest.mark.parametrize("case", CASES[:8], ids=str)
@pytest.mark.parametrize("kind", ["noise", "offset", "spike", "bright patch"])
def test_the_spectral_method_rounds_no_more_than_its_guard_assumes(free, monkeypatch, case, kind):
    layer, x = make(case)
    x, (_, k, stride) = x.detach(), case[2]
    if kind == "offset":
        x += 100
    elif kind == "spike":
        x[:, 3, k // 2, k // 2] = 1e6
    elif kind == "bright patch":
        x[:, :, :3, :3] *= 1e4
    monkeypatch.setattr(outliers, "find", lambda x, *_: torch.zeros(len(x), dtype=torch.bool))
    layer.bias = None
    errors = (layer(x) - copy.deepcopy(layer).double()(x.double())).abs().amax((1, 2, 3))
    sizes = nn.functional.avg_pool2d(x.square().mean(1), k, stride).sqrt().amax((1, 2))
    gain = layer.weight.flatten(1).norm(dim=1).max()
    assert (errors / (gain * sizes)).max() <= outliers.ROUNDING


@both_methods
def test_the_result_may_be_changed_in_place(free, case):
    def scaled_in_place(layer, x):
        return results(layer, x, lambda x: layer(x).mul_(2).tanh_())

    layer, x = make(case)
    assert_exact(layer, x, scaled_in_place)


@both_methods
@pytest.mark.parametrize("x_layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_result_has_the_layout_of_conv2d(free, case, x_layout, weight_layout):
    layer, x = make(case)
    layer.to(memory_format=weight_layout)
    x = x.contiguous(memory_format=x_layout)
    assert layer(x).stride() == nn.Conv2d.forward(layer, x).stride()


@both_methods
def test_a_parametrized_weight_is_computed_once_a_call(free, case):
    layer, x = make(case)
    parametrize.register_parametrization(layer, "weight", squeeze := nn.Tanh())
    calls = []
    squeeze.register_forward_hook(lambda *_: calls.append(1))
    layer(x)
    assert len(calls) == 1
    assert_exact(layer, x)


@pytest.mark.parametrize(
    "keywords",
    [
        dict(padding=1),
        dict(padding="same", padding_mode="reflect"),
        dict(stride=(1, 2)),
        dict(dilation=2, groups=2, bias=False),
        dict(kernel_size=(3, 5)),
        dict(dtype=torch.float64),
    ],
    ids=str,
)
def test_it_takes_every_argument_of_conv2d(free, keywords):
    keywords = dict(in_channels=16, out_channels=32, kernel_size=3) | keywords
    layer, plain = Convolution(**keywords), nn.Conv2d(**keywords)
    plain.load_state_dict(layer.state_dict())
    x = torch.randn(2, 16, 9, 9, dtype=layer.weight.dtype)
    assert torch.equal(layer(x), plain(x))


@both_methods
def test_transforms_export_and_autocast_see_conv2d(free, case):
    layer, x = make(case)
    x = x.detach()
    expected = nn.functional.conv2d(x, layer.weight, layer.bias, layer.stride)
    assert torch.equal(torch.func.vmap(layer)(x[None])[0], expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent + layer.bias[:, None, None], expected)
    graphs = [torch.export.export(layer, (x,)).graph]
    if hasattr(torch.jit, "trace"):
        graphs.append(torch.jit.trace(layer, x).graph)
    for graph in graphs:
        assert "aten" in str(graph)
        assert "capsroute::" not in str(graph)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


@both_methods
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_keeps_the_faster_way(free, case, backend):
    layer, x = make(case)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for images in (x, torch.cat([x, x]).detach().requires_grad_()):
        leaves = [images, *layer.parameters()]
        maps = compiled(images), layer(images)
        assert_same_bits(*((y, *torch.autograd.grad(y, leaves, y)) for y in maps))


@both_methods
def test_inference_mode_leaves_training_possible(free, case):
    fourier.tables.cache_clear()
    layer, x = make(case)
    with torch.inference_mode():
        y = layer(x)
    assert torch.equal(y, results(layer, x)[0])


def test_the_choice_of_method():
    model = CapsNet()
    first, primary = model.features[0], model.primary.conv
    features = torch.zeros(()).expand(128, 256, 20, 20)
    images = torch.zeros(128, 1, 28, 28)
    assert first.method(images.to(memory_format=torch.channels_last)) == "patches"
    assert first.method(images) == "conv2d"
    assert primary.method(features) == "spectral"
    assert primary.method(torch.zeros(()).expand(128, 256, 56, 56)) == "spectral"
    assert first.method(torch.zeros(1, 1, 28, 28)) == "conv2d"
    for x in (features[:4], features[:0], features[0], features.to("meta")):
        assert primary.method(x) == "conv2d"
    assert primary.method(torch.zeros(()).expand(512, 256, 9, 9)) == "conv2d"
    assert Convolution(256, 256, 2, 2).method(features) == "conv2d"
    assert Convolution(256, 250, 9, 2).method(features) == "conv2d"
    primary.padding = (1, 1)
    assert primary.method(features) == "conv2d"


@pytest.mark.parametrize(("batch", "method"), [(2, "conv2d"), (16, "spectral")])
def test_capsnet_agrees_with_itself_in_float64(batch, method):
    def capsules_and_gradients(model, images):
        capsules = model(images).capsules
        leaves = [*model.features.parameters(), *model.primary.parameters()]
        return capsules, *torch.autograd.grad(capsules.square().sum(), leaves)

    torch.manual_seed(0)
    model, images = CapsNet(), torch.rand(batch, 1, 28, 28)
    with torch.no_grad():
        # Sums of these are exact, so that no rounding takes a feature across the ReLU's kink.
        for x in (images, *model.features.parameters()):
            x.copy_((x * 64).round() / 64)
    assert model.primary.conv.method(model.features(images)) == method
    assert_exact(model, images, capsules_and_gradients)


def test_bad_input_gets_the_message_of_conv2d(free):
    layer, x = make(CASES[3])
    with pytest.raises(RuntimeError, match="to have 32 channels"):
        layer(x[:, :16])
    with pytest.raises(RuntimeError, match="Kernel size"):
        layer(x[:, :, :4])


def test_it_has_the_parameters_of_conv2d():
    torch.manual_seed(0)
    plain = nn.Conv2d(16, 32, 9, 2)
    torch.manual_seed(0)
    file = io.BytesIO()
    torch.save(Convolution(16, 32, 9, 2), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_steps_refuse_shapes_that_do_not_fit():
    a, b = torch.ones(2, 3, 4), torch.ones(2, 4, 16)
    with pytest.raises(RuntimeError, match="do not match"):
        kernels.product(a, b, torch.empty(2, 2, 16))
    with pytest.raises(RuntimeError, match="whole vectors"):
        kernels.product(a, b[..., :8], torch.empty(2, 3, 8))
    tables = fourier.tables(fourier.THREE_PRODUCTS, "image", (4, 4), (4, 4), torch.device("cpu"))
    with pytest.raises(RuntimeError, match="tables do not match"):
        kernels.transform(torch.ones(1, 16, 3, 4), torch.empty(22, 1, 16), *tables, False)
