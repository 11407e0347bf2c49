"""Whole models learn, in the precisions that people train in, and so on the fast paths."""

import digits
import pytest
import torch
from harness import operators_run
from torch import nn

from benchmarks import plain_layers
from capsroute import CapsNet, CapsuleLinear, MarginLoss, PrimaryCaps
from capsroute.training.loop import Step, make_optimizer, objective_of
from capsroute.training.precision import Precision


def losses(backend, device, dtype, channels):
    """Twelve steps on four batches, and the operators that ran."""
    images, labels = digits.sample().train.to(device)
    images = images / 255
    torch.manual_seed(0)
    model = CapsNet(backend=backend)
    if channels != 256:
        # conv2d is very slow in these dtypes on a CPU.
        model.features[0] = nn.Conv2d(1, channels, 9)
        model.primary = PrimaryCaps(channels, backend=backend)
    if backend == "reference":
        model.loss = plain_layers.loss
    model.to(device)
    if dtype == torch.float64:
        model, images = model.double(), images.double()
    precision = Precision(images.device, dtype if dtype.itemsize == 2 else None)
    learn = Step(objective_of(model), make_optimizer(model, lr=1e-3), precision)
    batches = torch.arange(64).split(16) * 3
    with operators_run() as counts:
        return torch.stack([learn(images[rows], labels[rows]) for rows in batches]), counts


@pytest.mark.parametrize(
    ("dtype", "channels", "tolerance"),
    [(torch.float64, 8, 1e-7), (torch.float32, 256, 1e-3), (torch.bfloat16, 8, 0.03)],
    ids=["float64", "float32", "bfloat16"],
)
def test_capsnet_learns_as_the_reference_does(device, dtype, channels, tolerance):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fused, counts = losses("native", device, dtype, channels)
        plain, none = losses("reference", device, dtype, channels)
    torch.testing.assert_close(fused, plain, rtol=tolerance, atol=0)
    assert fused[-4:].mean() < 0.6 * fused[0]
    assert counts
    assert not none
    if (device, dtype) == ("cpu", torch.float32):
        assert counts["capsroute::transform"]


@pytest.mark.parametrize("softmax_over", ["outputs", "inputs"])
def test_three_stacked_layers_learn_the_sample_digits(device, softmax_over):
    train, test = (split.to(device) for split in digits.sample()[:2])
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 5, stride=2),
        nn.ReLU(),
        PrimaryCaps(32, types=8, dim=8, kernel_size=5),
        CapsuleLinear(128, 8, 32, 8, softmax_over=softmax_over),
        CapsuleLinear(32, 8, 16, 12, softmax_over=softmax_over),
        CapsuleLinear(16, 12, 10, 16, softmax_over=softmax_over),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for rows in torch.randint(len(train.labels), (250, 32)):
        MarginLoss()(model(train.images[rows] / 255), train.labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        predicted = model(test.images / 255).norm(dim=-1).argmax(1)
    assert (predicted == test.labels).float().mean() > 0.8
