"""What the capsule models share: class capsules, a decoder, their loss and their figures."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.capsules import CapsuleLinear
from ..layers.convolution import in_fastest_layout
from ..layers.decoder import Decoder
from ..layers.losses import MarginLoss, class_lengths
from ..layers.scaling import scaling
from ..ops.backend import BackendName
from ..ops.linear import capsule_linear
from ..ops.tracing import exportable, fx_leaf
from .classifier import Classifier, Couplings, Mosaic

CLASS_DIM = 16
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


class CapsuleClassifier(Classifier):
    """A subclass makes the capsules that vote for the classes."""

    class_capsules: CapsuleLinear
    decoder: Decoder

    def __init__(
        self,
        image_shape: tuple[int, ...],
        mean: Sequence[float] | None,
        std: float,
        backend: BackendName,
    ) -> None:
        super().__init__()
        self.image_shape, self.backend = tuple(map(operator.index, image_shape)), backend
        if len(image_shape) != 3 or min(image_shape[1:]) < self.SMALLEST_SIDE:
            raise ValueError(
                f"image_shape must be (channels, height, width) with sides of at least"
                f" {self.SMALLEST_SIDE} pixels, got {self.image_shape}"
            )
        self.scaling = scaling(mean, std)

    def _voters(self, images: Tensor) -> Tensor:
        """The capsules [B, I, E] below the classes."""
        raise NotImplementedError

    def _prepared(self, images: Tensor) -> Tensor:
        return in_fastest_layout(self.scaling(_checked(images, self.image_shape)), self.backend)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> CapsNetOutput:
        """Classify images [B, *image_shape]. The decoder draws `labels`, or the predicted class."""
        capsules = self.class_capsules(self._voters(images))
        return _output(capsules, self.decoder(capsules, labels))

    def classify(self, images: Tensor) -> Tensor:
        return class_lengths(self.class_capsules(self._voters(images)))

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
        moves = (nudges[:, None, None] * torch.eye(CLASS_DIM)).to(image.device).flatten(0, 1)
        drawn = self.decoder(capsules + moves[:, None], lengths.argmax(1).expand(len(moves)))
        return Mosaic(
            drawn.unflatten(0, (-1, CLASS_DIM)),
            [str(d + 1) for d in range(CLASS_DIM)],
            [f"{nudge:+.2f}" if abs(nudge) > 1e-6 else "0" for nudge in nudges.tolist()],
            title="What each dimension of a class capsule draws",
            across="Dimension",
            down="Added",
        )

    def _couplings(self, image: Tensor) -> Couplings:
        """An image's couplings after each iteration, with inputs sorted by the winning class's."""
        layer, voters = self.class_capsules, self._voters(image[None])
        weight = layer.matrices(voters)
        keywords = dict(bias=layer.bias, return_couplings=True, **layer.options)
        routed = [capsule_linear(voters, weight, r + 1, **keywords) for r in range(layer.r)]
        capsules, last = routed[-1]
        order = last[0, :, capsules[0].norm(dim=1).argmax()].argsort(descending=True)
        return Couplings(image, torch.cat([c[:, order] for _, c in routed]))


@fx_leaf
def _checked(images: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    if images.shape[1:] != image_shape:
        wanted = ", ".join(map(str, image_shape))
        raise ValueError(f"images must be [B, {wanted}], got {list(images.shape)}")
    return images
