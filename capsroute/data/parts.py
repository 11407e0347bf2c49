"""What the readers of every format share: parts of a data set, their names, and their arrays."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..machine import memory_limit

Label = int | str
Progress = Callable[[str, int, int], None]

_ROLES = {
    "train": "train(ing)?",
    "test": "test(ing)?|t10k",
    "validation": "val|valid|validation|dev",
}
# Resampling takes pixels that ran from 0 to 1 a little past 1.
_OVERSHOOT = 1.25


class Part(NamedTuple):
    """Images [N, C, H, W] as bytes, or their files; labels [N]; and where each came from."""

    images: np.ndarray | list[Path]
    labels: np.ndarray  # whole numbers or names
    image_source: str
    label_source: str


# A reader for each role that a data set has, or for "all" where it is not split.
Parts = dict[str, Callable[[], Part]]


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+(?:10k)?", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role(name: str) -> str:
    """What a name such as "Training", "seg_test" or "X_val" says that it holds."""
    said = [r for r in _ROLES if any(re.fullmatch(f"({_ROLES[r]})(set)?", w) for w in words(name))]
    return said[0] if len(said) == 1 else "all"


def by_role(names: Iterable[str], place: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (first := found.setdefault(role(name), name)) != name:
            raise UserError(f"{place} has both {first} and {name}; keep or name only one of them")
    return found


def check_fits(shape: Iterable[int], itemsize: int, source: object) -> None:
    """Refuse an array from its header, before any memory is spent on it."""
    if (size := math.prod(shape := list(shape)) * itemsize) > memory_limit() / 2:
        raise UserError(
            f"{source} is too large: its header gives the shape {shape}, which is"
            f" {size / 1e9:,.1f} GB, or over half of this machine's memory"
        )


def channels_of_row(length: int) -> int | None:
    """The channels of a square image with so many numbers, if there is one."""
    return next((C for C in (1, 3) if C * math.isqrt(length // C) ** 2 == length > 0), None)


def _roughness(images: np.ndarray) -> float:
    some = images[:: max(1, len(images) // 200)].astype(np.float32)
    return sum(float(np.abs(np.diff(some, axis=axis)).mean()) for axis in (2, 3))


def _unflattened(rows: np.ndarray) -> np.ndarray:
    if not (C := channels_of_row(rows.shape[1])):
        return rows
    side = math.isqrt(rows.shape[1] // C)
    planes, pixels = rows.reshape(-1, C, side, side), rows.reshape(-1, side, side, C)
    # Colours come in either order. Read in the wrong one, neighbours differ far more.
    return (
        planes if C == 1 or side == 1 else min(planes, pixels.transpose(0, 3, 1, 2), key=_roughness)
    )


def as_pixels(images: np.ndarray, source: str) -> np.ndarray:
    """Images in any usual shape and range, as [N, C, H, W] of bytes."""
    if images.dtype.kind not in "biuf":
        raise UserError(f"{source} must be numbers, got {images.dtype}")
    if images.ndim == 2:
        images = _unflattened(images)
    elif images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise UserError(
            f"{source} must be [N, H, W], [N, H, W, C] with 1 or 3 channels, or rows that are"
            f" square images, got {list(images.shape)}"
        )
    lowest, highest = images.min(), images.max()
    if not 0 <= lowest <= highest <= 255:
        raise UserError(f"{source} runs from {lowest} to {highest}, not within 0 to 1 or 0 to 255")
    if images.dtype == np.uint8 and highest > _OVERSHOOT:
        return images
    pixels = np.empty(images.shape, np.uint8)
    for first in range(0, len(images), 256):
        some = images[first : first + 256]
        pixels[first : first + 256] = np.rint(
            some.clip(max=1) * np.float32(255) if highest <= _OVERSHOOT else some
        )
    return pixels


def as_labels(labels: np.ndarray, source: str) -> np.ndarray:
    """Labels in any usual shape, as [N] of whole numbers or of names."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return (
            np.char.decode(labels, "utf-8", "surrogateescape")
            if labels.dtype.kind == "S"
            else labels
        )
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
        if labels.ndim == 1 and (np.abs(labels) < 2.0**62).all() and not (labels % 1).any():
            return labels.astype(np.int64)
    raise UserError(f"{source} must be whole numbers or names [N], or one-hot [N, classes]")


def upright(images: np.ndarray, file: Path) -> np.ndarray:
    """EMNIST stores its images transposed, and only its files' names tell."""
    return images.swapaxes(2, 3) if file.name.lower().startswith("emnist") else images
