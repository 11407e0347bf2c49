"""CapsNet's sizes, its loss and its backend."""

import pytest
import torch
from harness import operators_run

from capsroute import CapsNet, MarginLoss
from capsroute.models.capsule_classifier import CapsNetOutput

pytestmark = pytest.mark.usefixtures("seeded")


def test_capsnet_has_the_papers_size():
    assert sum(p.numel() for p in CapsNet().parameters()) == 8_215_568


@pytest.mark.parametrize("image_shape", [(1, 28, 28), (3, 17, 22), (1, 18, 19)])
@pytest.mark.parametrize("batch", [0, 1])
def test_capsnet_fits_the_image(image_shape, batch):
    capsules, lengths, redrawn = CapsNet(image_shape, classes=7)(torch.rand(batch, *image_shape))
    assert (capsules.shape, redrawn.shape) == ((batch, 7, 16), (batch, *image_shape))
    torch.testing.assert_close(lengths, capsules.norm(dim=-1))


def test_capsnet_names_a_wrong_size():
    with pytest.raises(ValueError, match="at least 17"):
        CapsNet((1, 16, 28))
    with pytest.raises(ValueError, match=r"images must be \[B, 1, 17, 17\]"):
        CapsNet((1, 17, 17))(torch.rand(2, 17, 17))


def test_dropout_is_off_unless_asked_for():
    images = torch.rand(2, 1, 17, 17)
    plain, dropping = CapsNet((1, 17, 17)), CapsNet((1, 17, 17), dropout=0.5)
    assert torch.equal(plain(images).capsules, plain(images).capsules)
    assert not torch.equal(dropping(images).capsules, dropping(images).capsules)


def test_class_capsules_start_small():
    assert CapsNet().class_capsules.weight.std().item() == pytest.approx(0.01, rel=0.01)


def test_reconstruction_error_is_summed_over_pixels():
    capsules, labels = torch.rand(2, 10, 16), torch.tensor([3, 4])
    images = torch.ones(2, 1, 28, 28)
    loss = CapsNet.loss(CapsNetOutput(capsules, None, 0.5 * images), images, labels)
    torch.testing.assert_close(loss, MarginLoss()(capsules, labels) + 0.0005 * 784 * 0.25)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_reference_backend_turns_off_every_kernel(backend):
    model, images = CapsNet(backend=backend), torch.rand(16, 1, 28, 28)
    with operators_run() as counts:
        model(images).lengths.sum().backward()
        with torch.no_grad():
            model(images[:1])
    ours = {f"capsroute::{name}" for name in ("convolve", "squash", "linear")}
    assert set(counts) >= ours if backend == "auto" else not counts


def test_swapping_in_conv2d_changes_no_result():
    model, images = CapsNet(init_std=None), torch.rand(16, 1, 28, 28)
    expected = model(images).capsules
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, torch.nn.Conv2d):
                sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride
                setattr(parent, name, plain := torch.nn.Conv2d(*sizes))
                plain.load_state_dict(layer.state_dict())
    torch.testing.assert_close(model(images).capsules, expected)


def test_a_hook_on_the_first_convolution_sees_its_own_output():
    model, seen = CapsNet((1, 18, 18)), {}
    model.features[0].register_forward_hook(lambda _, x, y: seen.update(y=y))
    model.features[0].register_full_backward_hook(lambda _, x, y: seen.update(grad=y[0]))
    model(torch.rand(2, 1, 18, 18, requires_grad=True)).lengths.sum().backward()
    assert seen["y"].min() < 0
    assert seen["grad"].shape == seen["y"].shape
