"""What a model makes of labelled images."""

import torch
from torch import Tensor, nn

from ..data.augmentation import rotate
from ..data.sources import Split
from .ranks import Ranks

ANGLES = tuple(range(-60, 61, 15))


@torch.no_grad()
def lengths(model: nn.Module, images: Tensor, batch_size: int, degrees: int = 0) -> Tensor:
    """The lengths [N, classes] for images of bytes, turned by `degrees`, on the model's device."""
    model.eval()
    device = next(model.parameters()).device
    batches = (batch.to(device) / 255 for batch in images.split(batch_size))
    return torch.cat([model(rotate(x, degrees) if degrees else x).lengths for x in batches])


def confusion(model: nn.Module, split: Split, batch_size: int, degrees: int = 0) -> Tensor:
    """Counts [true class, predicted class]."""
    found = lengths(model, split.images, batch_size, degrees).cpu()
    J = found.shape[1]
    return torch.bincount(split.labels.cpu() * J + found.argmax(1), minlength=J * J).view(J, J)


def accuracy(counts: Tensor) -> float:
    return int(counts.trace()) / int(counts.sum())


def shared_accuracy(model: nn.Module, split: Split, batch_size: int, ranks: Ranks) -> float:
    """The accuracy on all of `split`, of which each rank looks at its share."""
    images, labels = map(ranks.share, split)
    right = torch.zeros((), dtype=torch.long, device=ranks.device)
    if len(labels):
        right += (lengths(model, images, batch_size).argmax(1) == labels).sum()
    return int(ranks.sum(right)) / len(split.labels)
