"""The capsule layers, the decoder and the loss."""

import pytest
import torch
from harness import run_script
from torch._dynamo.testing import CompileCounterWithBackend

from capsroute import CapsuleLinear, Decoder, MarginLoss, PrimaryCaps, capsule_linear, squash

B, I, J, D, E = 3, 11, 4, 6, 5
pytestmark = pytest.mark.usefixtures("seeded")


def test_module_passes_its_options_on():
    options = dict(softmax_over="inputs", leaky=True, detach=True)
    layer = CapsuleLinear(I, E, J, D, 2, bias=True, share_weights=True, **options)
    torch.nn.init.normal_(layer.bias)
    x, mask = 50 * torch.randn(B, I, E), torch.rand(B, I) < 0.5
    expected = capsule_linear(x, layer.weight, 2, bias=layer.bias, mask=mask, **options)
    assert layer.weight.shape == (1, J, D, E)
    assert torch.equal(layer(x, mask=mask), expected)


@pytest.mark.parametrize("sizes", [(288, 8, 32, 8), (32, 8, 20, 12), (20, 64, 4, 32)], ids=str)
@pytest.mark.parametrize("softmax_over", ["outputs", "inputs"])
def test_a_fresh_layers_first_sums_are_as_long_as_its_inputs(softmax_over, sizes):
    x = torch.nn.functional.normalize(torch.randn(64, *sizes[:2]), dim=-1)
    v = CapsuleLinear(*sizes, r=1, softmax_over=softmax_over)(x)
    # Squash takes a length of 1 to a half.
    assert v.norm(dim=-1).mean().item() == pytest.approx(0.5, rel=0.1)


def test_weights_start_at_a_given_scale():
    layer = CapsuleLinear(1152, 8, 10, 16, init_std=0.01)
    assert layer.weight.std().item() == pytest.approx(0.01, rel=0.01)


def test_primary_capsules_compiled_by_inductor_keep_the_heap_sound():
    # In a process of its own, since a damaged heap ends it.
    assert run_script("""
torch.manual_seed(0)
layer = capsroute.PrimaryCaps(64, 8, 8)
maps = torch.randn(16, 64, 42, 42, requires_grad=True)
def gradients(call):
    return torch.autograd.grad(call(maps).cos().sum(), [maps, *layer.parameters()])
torch.testing.assert_close(gradients(torch.compile(layer, fullgraph=True)), gradients(layer))
print(layer.conv.method(maps))
""") == ["spectral"]


def test_one_compiled_graph_of_primary_capsules_takes_every_map_size():
    layer, counter = PrimaryCaps(64, 8, 8), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(16, 64, 42, 40), (3, 64, 20, 27), (5, 64, 70, 33)]:
        maps = torch.randn(shape)
        assert torch.equal(compiled(maps), layer(maps))
    assert counter.frame_count == 1


def test_a_primary_capsule_is_channels_at_one_position():
    layer, features = PrimaryCaps(3, types=2, dim=4), torch.randn(2, 3, 11, 13)
    maps = layer.conv(features)
    expected = [maps[:, 4 * t : 4 * t + 4, y, x] for t in (0, 1) for y in (0, 1) for x in (0, 1, 2)]
    torch.testing.assert_close(layer(features), squash(torch.stack(expected, 1)))


@pytest.mark.parametrize("scale", [0, 1e-10, 1, 1e25])
def test_primary_capsules_are_squashed_at_any_length(scale):
    layer = PrimaryCaps(8, types=1, dim=8, kernel_size=1, stride=1)
    layer.conv = torch.nn.Identity()
    maps, upstream = (scale * torch.randn(2, 8, 3, 5)).requires_grad_(), torch.randn(2, 15, 8)
    got, expected = layer(maps), squash(maps.double().flatten(2).mT).float()
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)
    grad, wanted = (torch.autograd.grad(y, maps, upstream)[0] for y in (got, expected))
    torch.testing.assert_close(grad, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_decoder_sees_one_capsule():
    decoder, capsules = Decoder(), torch.rand(2, 10, 16, requires_grad=True)
    with torch.no_grad():
        capsules[0, 7] = capsules[1, 2] = 2

    def seen(labels):
        (grad,) = torch.autograd.grad(decoder(capsules, labels).sum(), capsules)
        return grad.any(-1).nonzero().tolist()

    assert seen(torch.tensor([4, 0])) == [[0, 4], [1, 0]]
    assert seen(None) == [[0, 7], [1, 2]]


def test_margin_loss_by_hand():
    capsules = torch.tensor([[[0.3, 0.4], [0.0, 0.3]], [[0.0, 0.0], [0.6, 0.8]]]).requires_grad_()
    loss = MarginLoss()
    for labels in (torch.tensor([0, 1]), torch.tensor([0, 1], dtype=torch.uint8), torch.eye(2)):
        assert loss(capsules, labels).item() == pytest.approx((0.4**2 + 0.5 * 0.2**2) / 2)
    both = loss(capsules, torch.ones(2, 2, dtype=torch.bool))
    assert both.item() == pytest.approx((0.4**2 + 0.6**2 + 0.9**2) / 2)
    assert torch.autograd.grad(both, capsules)[0].isfinite().all()
    other = MarginLoss(m_plus=0.6, m_minus=0.2, lambda_=2)(capsules, torch.tensor([0, 0]))
    assert other.item() == pytest.approx((0.1**2 + 2 * 0.1**2 + 0.6**2 + 2 * 0.8**2) / 2)


@pytest.mark.parametrize(
    "labels", [torch.zeros(2), torch.zeros(2, 1).long(), torch.zeros(3).long()]
)
def test_margin_loss_does_not_broadcast_labels(labels):
    with pytest.raises(ValueError, match="labels must"):
        MarginLoss()(torch.ones(2, 3, 4), labels)


@pytest.mark.parametrize("label", [-1, 3])
def test_margin_loss_rejects_a_label_out_of_range(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        MarginLoss()(torch.ones(1, 3, 4), torch.tensor([label]))


def test_margin_loss_weighs_classes_and_reduces(device):
    capsules = torch.tensor([[[0.5], [0.3]], [[0.2], [0.9]]], device=device)
    labels, weight = torch.tensor([0, 1], device=device), [2.0, 3.0]
    each = torch.tensor([2 * 0.4**2 + 3 * 0.5 * 0.2**2, 2 * 0.5 * 0.1**2], device=device)
    for reduction, wanted in dict(none=each, sum=each.sum(), mean=each.mean()).items():
        loss = MarginLoss(weight=weight, reduction=reduction, device=device)
        torch.testing.assert_close(loss(capsules, labels), wanted)
    with pytest.raises(ValueError, match=r"^reduction"):
        MarginLoss(reduction="batchmean")
    with pytest.raises(ValueError, match=r"^weight"):
        MarginLoss(weight=torch.ones(3))(capsules, labels)
