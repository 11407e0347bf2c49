"""A hierarchy of convolutional capsules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.capsules import CapsuleLinear, PrimaryCaps
from ..layers.decoder import Decoder
from ..layers.maps import CapsuleConv
from ..layers.scaling import SPREAD
from ..ops.backend import BackendName
from .capsule_classifier import CLASS_DIM, CapsuleClassifier

_CHANNELS, _TYPES, _LOW_DIM, _HIGH_DIM = 32, 16, 8, 16
# An image is halved once more for each doubling of its longer side past this.
_LONGEST_SIDE = 40
# Weights start this many times as large as a lone layer's would, since squash shortens each level.
_GAIN, _CLASS_STD = 2, 0.2


class _SharedOverPositions(CapsuleLinear):
    """Takes [B, positions·types, E], and has matrices for each type."""

    def matrices(self, x: Tensor) -> Tensor:
        return self.weight.repeat(x.shape[1] // self.weight.shape[0], 1, 1, 1)


def _keeping_scale(convolution: nn.Conv2d) -> nn.Conv2d:
    """With torch's own initial weights, each layer would shrink its input."""
    nn.init.kaiming_normal_(convolution.weight)
    if convolution.bias is not None:
        nn.init.zeros_(convolution.bias)
    return convolution


def _stem(channels: int, side: int) -> list[nn.Module]:
    first = _keeping_scale(nn.Conv2d(channels, _CHANNELS, 5, padding=2))
    layers = [first, nn.MaxPool2d(2), nn.ReLU()]
    for _ in range(math.ceil(math.log2(side / _LONGEST_SIDE))):
        layers += [_keeping_scale(nn.Conv2d(_CHANNELS, _CHANNELS, 3, 2, 1)), nn.ReLU()]
    return [*layers, _keeping_scale(nn.Conv2d(_CHANNELS, 2 * _CHANNELS, 3, 1, 1)), nn.ReLU()]


class ConvCapsNet(CapsuleClassifier):
    """A stem, primary capsules, two `CapsuleConv`, class capsules and a decoder.

    It takes the arguments of `CapsNet`, but for `init_std`. `options` go to each routing layer.
    """

    # The stem's pooling leaves one position of an image this small.
    SMALLEST_SIDE = 2

    def __init__(
        self,
        image_shape: tuple[int, ...] = (1, 28, 28),
        classes: int = 10,
        r: int = 3,
        *,
        dropout: float = 0.0,
        mean: Sequence[float] | None = None,
        std: float = SPREAD,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, mean, std, backend)
        options |= {"r": r, "backend": backend}
        self.features = nn.Sequential(
            *_stem(image_shape[0], max(image_shape[1:])), nn.Dropout(dropout)
        )
        self.primary = PrimaryCaps(
            2 * _CHANNELS, _TYPES, _LOW_DIM, 5, stride=2, padding=2, flatten=False, backend=backend
        )
        _keeping_scale(self.primary.conv)
        levels = [
            CapsuleConv(_TYPES, _LOW_DIM, _TYPES, dim, 3, stride=2, padding=1, **options)
            for dim in (_LOW_DIM, _HIGH_DIM)
        ]
        for level in levels:
            level.init_std *= _GAIN
            level.reset_parameters()
        self.hierarchy = nn.Sequential(*levels)
        self.class_capsules = _SharedOverPositions(
            _TYPES, _HIGH_DIM, classes, CLASS_DIM, init_std=_CLASS_STD, **options
        )
        self.decoder = Decoder(classes, CLASS_DIM, self.image_shape)
        self.to(device=device, dtype=dtype)

    def _voters(self, images: Tensor) -> Tensor:
        top = self.hierarchy(self.primary(self.features(self._prepared(images))))
        return top.permute(0, 3, 4, 1, 2).flatten(1, 3)
