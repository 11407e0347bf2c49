"""An ordinary convolutional network, to compare a CapsNet with."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.scaling import SPREAD, scaling
from ..ops.tracing import exportable
from .classifier import Classifier


class CNNOutput(NamedTuple):
    """Logits [B, classes], and their softmax, which stands where a CapsNet has its lengths."""

    logits: Tensor
    lengths: Tensor


_output = exportable(CNNOutput)


class CNN(Classifier):
    """Two pooled 3×3 convolutions and a hidden layer, on whose output `dropout` acts."""

    # Two poolings leave one position of an image this small.
    SMALLEST_SIDE = 4

    def __init__(
        self,
        image_shape: tuple[int, ...] = (1, 28, 28),
        classes: int = 10,
        *,
        dropout: float = 0.0,
        mean: Sequence[float] | None = None,
        std: float = SPREAD,
    ) -> None:
        super().__init__()
        self.image_shape = channels, height, width = tuple(image_shape)
        if min(height, width) < self.SMALLEST_SIDE:
            raise ValueError(
                f"image_shape must have sides of at least {self.SMALLEST_SIDE} pixels,"
                f" got {self.image_shape}"
            )
        self.scaling = scaling(mean, std)
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * (height // 4) * (width // 4), 128),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(128, classes),
        )

    def forward(self, images: Tensor, labels: Tensor | None = None) -> CNNOutput:
        """`labels` are taken, and ignored, so that all models are called alike."""
        logits = self.layers(self.scaling(images)).float()
        return _output(logits, logits.softmax(1))

    @staticmethod
    def loss(output: CNNOutput, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(output.logits, labels)
