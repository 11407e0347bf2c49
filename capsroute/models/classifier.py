"""What the trainer and the report ask of a model."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn


class Mosaic(NamedTuple):
    """A figure of images [rows, columns, C, H, W], with a name for each column and row."""

    images: Tensor
    columns: list[str]
    rows: list[str]
    title: str = ""
    across: str = ""  # what the columns are
    down: str = ""


class Couplings(NamedTuple):
    """A figure of one image [C, H, W], and its couplings [iterations, inputs, classes]."""

    image: Tensor
    couplings: Tensor


class Classifier(nn.Module):
    """`model(images, labels=None)` gives a named tuple with `lengths` [B, classes]."""

    SMALLEST_SIDE: ClassVar[int]
    image_shape: tuple[int, ...]

    def classify(self, images: Tensor) -> Tensor:
        """The `lengths` alone, without any work that only training needs."""
        return self(images).lengths

    @staticmethod
    def arguments(
        image_shape: list[int], classes: int, dropout: float, iterations: int
    ) -> dict[str, Any]:
        """The constructor's arguments for a new run, which stores them as JSON."""
        return dict(image_shape=image_shape, classes=classes, dropout=dropout)

    @staticmethod
    def loss(output: Any, images: Tensor, labels: Tensor) -> Tensor:
        """The training loss, as a mean over the batch."""
        raise NotImplementedError

    def figures(
        self, examples: Tensor, names: list[str], image: Tensor
    ) -> dict[str, Mosaic | Couplings]:
        """The model's own figures, of some `examples` with their class names and of one `image`."""
        return {}
