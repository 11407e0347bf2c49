"""What a model makes of labelled images."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..data.augmentation import Fill, rotate
from ..data.sources import Split
from ..models import Classifier
from .ranks import Ranks

ANGLES = tuple(range(-60, 61, 15))


@torch.no_grad()
def lengths(
    model: Classifier, images: Tensor, batch_size: int, degrees: int = 0, fill: Fill = "edge"
) -> Iterator[Tensor]:
    """Each batch's lengths for images of bytes, turned by `degrees`, on the model's device."""
    model.eval()
    device = next(model.parameters()).device
    for batch in images.split(batch_size):
        x = batch.to(device) / 255
        yield model.classify(rotate(x, degrees, fill) if degrees else x)


def predictions(
    model: Classifier, images: Tensor, batch_size: int, degrees: int = 0, fill: Fill = "edge"
) -> Tensor:
    """Each image's class, on the images' device."""
    found = [batch.argmax(1) for batch in lengths(model, images, batch_size, degrees, fill)]
    return torch.cat(found).to(images.device)


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    return int((predicted == labels).sum()) / len(labels)


def shared_counts(
    model: Classifier, split: Split, classes: int, batch_size: int, ranks: Ranks
) -> tuple[int, Tensor]:
    """How many images are right, and how many each class gets. Each rank looks at its share."""
    images, labels = map(ranks.share, split)
    predicted = predictions(model, images, batch_size) if len(labels) else labels
    return int(ranks.sum((predicted == labels).sum())), ranks.sum(
        predicted.bincount(minlength=classes)
    )
