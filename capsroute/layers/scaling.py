"""Bringing any data set's pixels to the brightness and contrast that the models learn from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# That of MNIST, for which the initial weights and the learning rate were chosen.
SPREAD = 0.3


class Scaling(nn.Module):
    """Takes images with the given `mean` for each channel and `std` to 0 and SPREAD.

    Without that, a bright background makes every primary capsule long, and squash leaves them no
    gradient.
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, mean: Sequence[float], std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("gain", torch.tensor(SPREAD / std))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.gain


def scaling(mean: Sequence[float] | None, std: float) -> nn.Module:
    return nn.Identity() if mean is None else Scaling(mean, std)


def measure(images: Tensor) -> dict[str, float | list[float]]:
    """`mean` and `std` for images [N, C, H, W] of bytes, from exact counts of their values."""
    counts = sum(
        torch.stack([plane.flatten().bincount(minlength=256) for plane in some.unbind(1)])
        for some in images.split(1024)
    )
    shares, values = counts / (images.numel() / images.shape[1]), torch.arange(256) / 255
    mean = (shares * values).sum(1, keepdim=True)
    std = (shares * (values - mean) ** 2).sum(1).mean().sqrt()
    return {"mean": [round(float(x), 4) for x in mean], "std": max(round(float(std), 4), 0.002)}
