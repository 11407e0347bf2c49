"""The CapsNet of Sabour, Frosst and Hinton (2017)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.capsules import CapsuleLinear, PrimaryCaps
from ..layers.convolution import Convolution
from ..layers.decoder import Decoder
from ..layers.scaling import SPREAD
from ..ops.backend import BackendName
from .capsule_classifier import CLASS_DIM, CapsuleClassifier

_KERNEL, _CHANNELS, _TYPES, _PRIMARY_DIM = 9, 256, 32, 8


class CapsNet(CapsuleClassifier):
    """A convolution, primary capsules, routed class capsules and a decoder.

    `image_shape` is (channels, height, width). `dropout` acts on the first convolution's features.
    `backend` governs every layer. `init_std` and `options` go to `CapsuleLinear`. Given the
    training images' `mean`, for each channel, and `std`, it scales its input by them.
    """

    # Two unpadded convolutions leave one position of an image this small.
    SMALLEST_SIDE = 2 * _KERNEL - 1

    def __init__(
        self,
        image_shape: tuple[int, ...] = (1, 28, 28),
        classes: int = 10,
        r: int = 3,
        *,
        dropout: float = 0.0,
        mean: Sequence[float] | None = None,
        std: float = SPREAD,
        init_std: float | None = 0.01,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, mean, std, backend)
        rows, columns = ((side - self.SMALLEST_SIDE) // 2 + 1 for side in image_shape[1:])
        self.features = nn.Sequential(
            Convolution(image_shape[0], _CHANNELS, _KERNEL, backend=backend),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.primary = PrimaryCaps(
            _CHANNELS, _TYPES, _PRIMARY_DIM, _KERNEL, stride=2, backend=backend
        )
        self.class_capsules = CapsuleLinear(
            _TYPES * rows * columns,
            _PRIMARY_DIM,
            classes,
            CLASS_DIM,
            r,
            init_std=init_std,
            backend=backend,
            **options,
        )
        self.decoder = Decoder(classes, CLASS_DIM, self.image_shape)
        self.to(device=device, dtype=dtype)

    def _voters(self, images: Tensor) -> Tensor:
        return self.primary(self.features(self._prepared(images)))
