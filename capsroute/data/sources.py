"""Data sets: which one a name or a path means, and the checks that every format must pass."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from . import download, formats, labels, sizes
from .parts import Label, Part, Parts, Progress

SAMPLE = Path(__file__).with_name("sample")
NAMES = ("sample", *download.SOURCES)
# Splits whose brightest pixels differ by more were scaled differently.
_WIDEST_RATIO = 8
FASHION_CLASSES: list[Label] = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]


class Split(NamedTuple):
    """Images [N, C, H, W] as bytes, and their class indices [N]."""

    images: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))

    def only(self, marked: Tensor) -> "Split":
        return Split(self.images[marked], self.labels[marked])


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: list[Label]
    validation: Split | None = None
    resized: bool = False
    notes: Sequence[str] = ()  # what the user should hear of how it was read

    def checksum(self) -> int:
        checksum = 0
        for values in (*self.train, *self.test):
            checksum = zlib.crc32(values.numpy().data, checksum)
        return checksum


class Wanted(NamedTuple):
    """What a data set is to be read as. What is None follows from the data."""

    size: sizes.Size | None = None
    channels: int | None = None
    classes: list[Label] | None = None
    smallest_side: int = 1  # that the model takes


AS_IT_IS = Wanted()


def absolute(data: str) -> str:
    """`data`, spelled so that it means the same in any working directory."""
    path = Path(data).expanduser()
    return str(path.absolute()) if data not in NAMES and path.exists() else data


def check_in_place(data: str, run: object) -> None:
    if data not in NAMES and not Path(data).exists():
        raise UserError(f"the data of {run} is no longer at {data}; give its new place with --data")


def _parts(data: str, progress: Progress, notes: list[str]) -> Parts:
    """A lone validation set is "test". Where there is neither, the training set is "all"."""
    if data in NAMES:
        path = SAMPLE if data == "sample" else download.fetch(data, progress)
    elif not (path := Path(data).expanduser()).exists():
        raise UserError(f"--data {data} is not {', '.join(NAMES)}, or a path that exists")
    parts = formats.parts(path, notes)
    if "all" in parts and "train" in parts:
        raise UserError(f"{data} has a training set, and images in no split; keep one of the two")
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")
    first = "train" if "test" in parts else "all"
    return {first if role in ("train", "all") else role: read for role, read in parts.items()}


def _splits(
    parts: dict[str, Part], wanted: Wanted, owner: str, progress: Progress
) -> dict[str, Split]:
    assert wanted.size
    assert wanted.classes
    for part in parts.values():
        if len(part.images) != len(part.labels):
            raise UserError(
                f"{part.image_source} has {len(part.images):,} images,"
                f" but {part.label_source} has {len(part.labels):,} labels"
            )
    indices = {role: labels.indices(part, wanted.classes, owner) for role, part in parts.items()}
    images = {role: sizes.images_of(part, wanted.size, progress) for role, part in parts.items()}
    channels = wanted.channels or max(x.shape[1] for x in images.values())
    return {
        role: Split(
            sizes.with_channels(images.pop(role), channels).contiguous(),
            torch.from_numpy(indices[role]),
        )
        for role in parts
    }


def _divided(whole: Split) -> tuple[Split, Split]:
    held = torch.from_numpy(labels.held_for_testing(whole.labels.numpy()))
    return whole.only(~held), whole.only(held)


def load(data: str, progress: Progress = lambda *_: None, wanted: Wanted = AS_IT_IS) -> Dataset:
    """The data set of a name or a path. A name wins. `progress` hears (what, done, total)."""
    notes: list[str] = []
    readers = _parts(data, progress, notes)
    if "train" not in readers and "all" not in readers:
        raise UserError(f"{data} has a test set, but no training set")
    parts = {role: read() for role, read in readers.items()}
    first = parts.get("train") or parts["all"]
    found = [size for part in parts.values() for size in sizes.sample(part)]
    size = wanted.size or sizes.choose(found, wanted.smallest_side)
    classes = wanted.classes or (
        FASHION_CLASSES if data == "fashion-mnist" else labels.classes_of(first)
    )
    splits = _splits(
        parts,
        wanted._replace(size=size, classes=classes),
        "the run's" if wanted.classes else "the training set's",
        progress,
    )
    brightest = {
        parts[role].image_source: int(split.images.max()) for role, split in splits.items()
    }
    if _WIDEST_RATIO * min(brightest.values()) <= max(brightest.values()):
        dimmest = min(brightest, key=brightest.__getitem__)
        raise UserError(
            f"{dimmest} is all but black: its brightest pixel is {brightest[dimmest]} of 255;"
            " scale all the images alike"
        )
    if "all" in splits:
        splits["train"], splits["test"] = _divided(splits.pop("all"))
        if not (count := len(splits["test"].labels)):
            raise UserError(f"{data} has only one image of each class, which leaves none to test")
        notes.append(f"{data} has no test set, so {count:,} of its images are held out as one")
    return Dataset(
        splits["train"],
        splits["test"],
        classes,
        splits.get("validation"),
        set(found) != {size},
        notes,
    )


def load_test(
    data: str, wanted: Wanted, checksum: int, own: bool, progress: Progress
) -> tuple[Split, list[str]]:
    """What a run is tested on, with notes. Data with no split is taken whole, unless it is the
    run's own: by its place, or by its checksum."""
    notes: list[str] = []
    readers = _parts(data, progress, notes)
    role = "test" if "test" in readers else "all"
    split = _splits({role: readers[role]()}, wanted, "the run's", progress)[role]
    if role == "test":
        return split, notes
    train, test = _divided(split)
    if Dataset(train, test, []).checksum() == checksum:
        return test, notes
    if own:
        raise UserError(
            f"{data} has changed since the run began, so the images that it held out are not"
            " known; give other images with --data"
        )
    whole = f"{data} has no test set, so all of it is tested, with any image that was trained on"
    return split, [*notes, whole]


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """The images to train on, and `count` others: the same for every seed, and from all over."""
    total = len(split.labels)
    if count >= total:
        raise UserError(f"--validation {count} leaves none of the {total:,} training images")
    held = torch.zeros(total, dtype=torch.bool)
    held[torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count]] = True
    return split.only(~held) if count else split, split.only(held)
