"""The size that a data set is trained at, and bringing images to a shape."""

import math
import statistics
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..machine import memory_limit
from .parts import Part, Progress

Size = tuple[int, int]  # height and width

# A CapsNet's step takes some 15 times as long at the first as at the second.
LARGEST_KEPT, USUAL_SIDE = 64, 32
_MOST_MEASURED, _PIXELS_AT_A_TIME = 200, 1 << 22


def sample(part: Part) -> list[Size]:
    """The sizes of images from all over a part."""
    if isinstance(part.images, np.ndarray):
        return [(part.images.shape[2], part.images.shape[3])]
    from . import pictures  # Only pictures pay for importing Pillow.

    return list(
        pictures.each(
            pictures.size_of, part.images[:: math.ceil(len(part.images) / _MOST_MEASURED)]
        )
    )


def choose(sizes: list[Size], smallest: int) -> Size:
    """Their one size if it is workable, or else a small one with their usual proportions."""
    if (
        len(set(sizes)) == 1
        and min(sizes[0]) >= smallest
        and math.prod(sizes[0]) <= LARGEST_KEPT**2
    ):
        return sizes[0]
    stretch = statistics.median_low(math.sqrt(h / w) for h, w in sizes)
    h, w = (min(max(round(USUAL_SIDE * s), smallest), LARGEST_KEPT) for s in (stretch, 1 / stretch))
    return h, w


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Bytes [N, C, H, W] as grey or as colour."""
    if images.shape[1] > channels:
        red, green, blue = images.split(1, dim=1)
        return (0.299 * red + 0.587 * green + 0.114 * blue).round().byte()
    return images.expand(-1, channels, -1, -1)


def _new(count: int, channels: int, size: Size, source: str) -> Tensor:
    if (needed := count * channels * math.prod(size)) > memory_limit() / 2:
        raise UserError(
            f"{source} is too large: {count:,} images of {size[0]}×{size[1]} are"
            f" {needed / 1e9:,.1f} GB, or over half of the memory; give a smaller --image-size"
        )
    return torch.empty(count, channels, *size, dtype=torch.uint8)


def _of_pictures(paths: list[Path], size: Size, source: str, progress: Progress) -> Tensor:
    from . import pictures

    images, grey = _new(len(paths), 3, size, source), True
    places = images.numpy()
    for index, image in enumerate(pictures.each(lambda path: pictures.read(path, size), paths)):
        places[index] = image
        grey = grey and bool((image == image[0]).all())
        progress(f"Reading {source}", index + 1, len(paths))
    return images[:, :1] if grey else images


def images_of(part: Part, size: Size, progress: Progress) -> Tensor:
    """Bytes [N, C, *size]. Pictures that are all grey get one channel."""
    if isinstance(part.images, list):
        return _of_pictures(part.images, size, part.image_source, progress)
    given = torch.from_numpy(np.require(part.images, requirements="W"))
    if given.shape[2:] == size:
        return given
    images = _new(len(given), given.shape[1], size, part.image_source)
    count = math.ceil(_PIXELS_AT_A_TIME / max(given[0].numel(), images[0].numel()))
    for place, some in zip(images.split(count), given.split(count), strict=True):
        place.copy_(F.interpolate(some.float(), size, mode="bilinear", antialias=True).round())
    return images
