"""Data sets: which one a name or a path means, and the checks that every format must pass."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from . import download, formats
from .formats import Label, Part, Progress

SAMPLE = Path(__file__).with_name("sample")
NAMES = ("sample", *download.SOURCES)
# A split with no brighter pixel was scaled wrongly, as 12 bits stored in 16 are.
DIMMEST = 32
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class Split(NamedTuple):
    """Images [N, C, H, W] as bytes, and their class indices [N]."""

    images: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: list[Label]

    def checksum(self) -> int:
        checksum = 0
        for values in (*self.train, *self.test):
            checksum = zlib.crc32(values.numpy().data, checksum)
        return checksum


def absolute(data: str) -> str:
    """`data`, spelled so that it means the same in any working directory."""
    path = Path(data).expanduser()
    return str(path.absolute()) if data not in NAMES and path.exists() else data


def _numbered_classes(train: Part, test: Part) -> list[Label]:
    used = np.unique(train.labels)
    last = int(used[-1])
    # A few digits may lack one, and EMNIST's letters start at 1. Any other gap is a stray label.
    if last > 9 and np.count_nonzero(used) < last:
        raise UserError(
            f"{train.label_source} has the label {last}, which is out of range for its"
            f" {len(used)} classes; number them from 0 without gaps"
        )
    if (label := test.labels.max()) > last:
        raise UserError(
            f"{test.label_source} has the test label {label}, but training labels end at {last}"
        )
    return list(range(last + 1))


def _split(part: Part) -> Split:
    if len(part.images) != len(part.labels):
        raise UserError(
            f"{part.image_source} has {len(part.images):,} images,"
            f" but {part.label_source} has {len(part.labels):,} labels"
        )
    if (lowest := part.labels.min()) < 0:
        raise UserError(f"{part.label_source} has the label {lowest}, but labels start at 0")
    if (brightest := part.images.max()) < DIMMEST:
        raise UserError(
            f"{part.image_source} is all but black: its brightest pixel is {brightest} of 255;"
            " scale the images to their whole range"
        )
    images = torch.from_numpy(np.require(part.images, requirements=("C", "W")))
    return Split(images, torch.from_numpy(part.labels.astype(np.int64)))


def _read(
    data: str, splits: tuple[str, ...], progress: Progress
) -> tuple[list[Part], list[Label] | None]:
    if data in NAMES:
        path = SAMPLE if data == "sample" else download.fetch(data, progress)
    elif not (path := Path(data).expanduser()).exists():
        raise UserError(f"--data {data} is not {', '.join(NAMES)}, or a path that exists")
    parts, names = formats.read(path, splits, progress)
    return parts, list(FASHION_CLASSES) if data == "fashion-mnist" else names


def load_test(data: str, progress: Progress) -> tuple[Split, list[Label]]:
    """The test set alone, and the classes that its labels index."""
    (part,), names = _read(data, ("test",), progress)
    images, labels = _split(part)
    used, indices = labels.unique(return_inverse=True)
    return Split(images, indices), [names[label] if names else label for label in used.tolist()]


def load(data: str, progress: Progress = lambda *_: None) -> Dataset:
    """The data set of a name or a path. A name wins. `progress` hears (what, done, total)."""
    (train, test), names = _read(data, formats.SPLITS, progress)
    splits = _split(train), _split(test)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise UserError(
            f"{test.image_source} has test images of {list(test.images.shape[1:])},"
            f" but the training images are {list(train.images.shape[1:])}"
        )
    classes = names or _numbered_classes(train, test)
    if len(classes) < 2:
        raise UserError(f"{train.label_source} has only one class")
    return Dataset(*splits, classes)


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """The images to train on, and `count` others: the same for every seed, and from all over."""
    total = len(split.labels)
    if count >= total:
        raise UserError(f"--validation {count} leaves none of the {total:,} training images")
    held = torch.zeros(total, dtype=torch.bool)
    held[torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count]] = True
    kept = Split(split.images[~held], split.labels[~held]) if count else split
    return kept, Split(split.images[held], split.labels[held])
