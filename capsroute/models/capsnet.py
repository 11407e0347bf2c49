"""The CapsNet of Sabour, Frosst and Hinton (2017)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.capsules import CapsuleLinear, PrimaryCaps
from ..layers.convolution import Convolution, in_fastest_layout
from ..layers.decoder import Decoder
from ..layers.losses import MarginLoss, class_lengths
from ..layers.scaling import SPREAD, scaling
from ..ops.backend import BackendName
from ..ops.linear import capsule_linear
from ..ops.tracing import exportable, fx_leaf
from .classifier import Classifier, Couplings, Mosaic

_KERNEL, _CHANNELS, _TYPES, _PRIMARY_DIM, _CLASS_DIM = 9, 256, 32, 8, 16
RECONSTRUCTION_WEIGHT = 0.0005

_margin_loss = MarginLoss()


class CapsNetOutput(NamedTuple):
    """Class capsules [B, classes, 16], their lengths [B, classes], and the images redrawn."""

    capsules: Tensor
    lengths: Tensor
    reconstruction: Tensor


_new_output = exportable(CapsNetOutput)


@fx_leaf
def _output(capsules: Tensor, reconstruction: Tensor) -> CapsNetOutput:
    return _new_output(capsules, class_lengths(capsules), reconstruction)


class CapsNet(Classifier):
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
        **options: Any,
    ) -> None:
        super().__init__()
        self.image_shape, self.backend = tuple(image_shape), backend
        if len(image_shape) != 3 or min(image_shape[1:]) < self.SMALLEST_SIDE:
            raise ValueError(
                f"image_shape must be (channels, height, width) with sides of at least"
                f" {self.SMALLEST_SIDE} pixels, got {self.image_shape}"
            )
        rows, columns = ((side - self.SMALLEST_SIDE) // 2 + 1 for side in image_shape[1:])
        self.scaling = scaling(mean, std)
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
            _CLASS_DIM,
            r,
            init_std=init_std,
            backend=backend,
            **options,
        )
        self.decoder = Decoder(classes, _CLASS_DIM, self.image_shape)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> CapsNetOutput:
        """Classify images [B, *image_shape]. The decoder draws `labels`, or the predicted class."""
        capsules = self.class_capsules(self._primary_capsules(images))
        return _output(capsules, self.decoder(capsules, labels))

    def classify(self, images: Tensor) -> Tensor:
        return class_lengths(self.class_capsules(self._primary_capsules(images)))

    def _primary_capsules(self, images: Tensor) -> Tensor:
        scaled = self.scaling(_checked(images, self.image_shape))
        return self.primary(self.features(in_fastest_layout(scaled, self.backend)))

    @staticmethod
    def arguments(
        image_shape: list[int], classes: int, dropout: float, iterations: int
    ) -> dict[str, Any]:
        return Classifier.arguments(image_shape, classes, dropout, iterations) | {"r": iterations}

    @staticmethod
    def loss(output: CapsNetOutput, images: Tensor, labels: Tensor) -> Tensor:
        """The margin loss, plus a little of the squared error summed over each image's pixels."""
        squared_error = nn.functional.mse_loss(output.reconstruction, images)
        weight = RECONSTRUCTION_WEIGHT * math.prod(images.shape[1:])
        return _margin_loss(output.capsules, labels).add(squared_error, alpha=weight)

    def figures(
        self, examples: Tensor, names: list[str], image: Tensor
    ) -> dict[str, Mosaic | Couplings]:
        redrawn = torch.stack([examples, self(examples).reconstruction])
        return {
            "reconstructions": Mosaic(redrawn, names, ["Input", "Redrawn"]),
            "dimensions": self._dimensions(image),
            "couplings": self._couplings(image),
        }

    def _dimensions(self, image: Tensor) -> Mosaic:
        """Redraw an image with each dimension of its longest capsule moved, as in the paper."""
        capsules, lengths, _ = self(image[None])
        nudges = torch.linspace(-0.25, 0.25, 7)
        moves = (nudges[:, None, None] * torch.eye(_CLASS_DIM)).to(image.device).flatten(0, 1)
        drawn = self.decoder(capsules + moves[:, None], lengths.argmax(1).expand(len(moves)))
        return Mosaic(
            drawn.unflatten(0, (-1, _CLASS_DIM)),
            [str(d + 1) for d in range(_CLASS_DIM)],
            [f"{nudge:+.2f}" if abs(nudge) > 1e-6 else "0" for nudge in nudges.tolist()],
            title="What each dimension of a class capsule draws",
            across="Dimension",
            down="Added",
        )

    def _couplings(self, image: Tensor) -> Couplings:
        """An image's couplings after each iteration, with inputs sorted by the winning class's."""
        layer, primary = self.class_capsules, self._primary_capsules(image[None])
        keywords = dict(bias=layer.bias, return_couplings=True, **layer.options)
        routed = [capsule_linear(primary, layer.weight, r + 1, **keywords) for r in range(layer.r)]
        capsules, last = routed[-1]
        order = last[0, :, capsules[0].norm(dim=1).argmax()].argsort(descending=True)
        return Couplings(image, torch.cat([c[:, order] for _, c in routed]))


@fx_leaf
def _checked(images: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    if images.shape[1:] != image_shape:
        wanted = ", ".join(map(str, image_shape))
        raise ValueError(f"images must be [B, {wanted}], got {list(images.shape)}")
    return images
