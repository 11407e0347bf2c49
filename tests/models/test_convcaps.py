"""ConvCapsNet's sizes and backend, and the example that segments with capsules."""

import pytest
import torch
from harness import ROOT

from capsroute import ConvCapsNet
from examples import overlapping_digits

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.parametrize("side", [2, 28, 224, 4096])
def test_it_has_under_a_million_parameters_without_its_decoder(side):
    with torch.device("meta"):
        model = ConvCapsNet((3, side, side))
    del model.decoder
    assert sum(p.numel() for p in model.parameters()) < 1_000_000


@pytest.mark.parametrize("image_shape", [(1, 28, 28), (3, 2, 5), (1, 90, 31)])
@pytest.mark.parametrize("batch", [0, 2])
def test_it_answers_as_capsnet_does(image_shape, batch):
    model, images = ConvCapsNet(image_shape, classes=7), torch.rand(batch, *image_shape)
    capsules, lengths, redrawn = model(images)
    assert (capsules.shape, redrawn.shape) == ((batch, 7, 16), (batch, *image_shape))
    torch.testing.assert_close(model.classify(images), capsules.norm(dim=-1))
    torch.testing.assert_close(lengths, capsules.norm(dim=-1))


def test_its_gradients_are_the_references(device):
    images, labels = torch.rand(3, 1, 20, 20, device=device), torch.arange(3, device=device)
    grads = []
    for backend in ("native", "reference"):
        torch.manual_seed(0)
        model = ConvCapsNet((1, 20, 20), backend=backend).to(device, torch.float64)
        loss = model.loss(model(images.double(), labels), images.double(), labels)
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*grads)


def test_the_example_is_short_and_runs(capsys):
    assert len((ROOT / "examples/overlapping_digits.py").read_text().splitlines()) < 80
    learnt, unseparated = overlapping_digits.main(steps=5)
    assert f"{learnt:.2f}" in capsys.readouterr().out
    assert 0.5 < unseparated < 0.7


@pytest.mark.slow
def test_the_example_learns_to_separate_the_digits():
    learnt, unseparated = overlapping_digits.main()
    assert learnt > unseparated + 0.1
