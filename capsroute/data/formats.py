"""Reading IDX files, Keras-style .npz files and folders of pictures."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError

Label = int | str
Progress = Callable[[str, int, int], None]

SPLITS = ("train", "test")
_IDX_PAIRS = {
    split: (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte")
    for split, prefix in zip(SPLITS, ("train", "t10k"), strict=True)
}
IDX_FILES = tuple(name for pair in _IDX_PAIRS.values() for name in pair)
# Resampling takes pixels that ran from 0 to 1 a little past 1.
_OVERSHOOT = 1.25


class Part(NamedTuple):
    """Images [N, C, H, W] as bytes and whole-number labels, with where each came from."""

    images: np.ndarray
    labels: np.ndarray
    image_source: str
    label_source: str


def read(
    path: Path, splits: tuple[str, ...], progress: Progress
) -> tuple[list[Part], list[Label] | None]:
    """A part for each of `splits`, and the classes' names where the format has them."""
    if path.is_file():
        return _read_npz(path, splits), None
    places = [path, path / "raw", *sorted(path.glob("*MNIST/raw"))]
    found = [place for place in places if any(find_idx(place, name) for name in IDX_FILES)]
    if len(found) > 1 and found[0] != path:
        raise UserError(f"{path} holds several data sets; choose {' or '.join(map(str, found))}")
    if found:
        return [_read_idx_part(found[0], *_IDX_PAIRS[split]) for split in splits], None
    if missing := [split for split in splits if not (path / split).is_dir()]:
        held = ", ".join(entry.name for entry in _visible(path)[:6]) or "nothing"
        raise UserError(
            f"{path} has no folder named {missing[0]}, and no {_IDX_PAIRS[missing[0]][0]};"
            f" it holds {held}"
        )
    return _read_folders([path / split for split in splits], progress)


def find_idx(folder: Path, name: str) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))
    # Some archivers unpack each file into a folder of its own name.
    paths = (
        place / f"{spelling}{suffix}"
        for place in (folder, folder / name)
        for suffix in ("", ".gz")
        for spelling in spellings
    )
    return next((path for path in paths if path.is_file()), None)


def unpacked(content: bytes, source: object) -> bytes:
    """`content`, unzipped if it is gzipped: browsers unpack a download and keep its name."""
    try:
        return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{source} is cut short or damaged: {error}") from None


def _read_idx(folder: Path, name: str, rank: int) -> tuple[np.ndarray, str]:
    if not (path := find_idx(folder, name)):
        raise UserError(f"{folder} has no {name}, gzipped or not")
    content = unpacked(path.read_bytes(), path)
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise UserError(f"{path} is not an IDX file of bytes with {rank} axes")
    shape = np.frombuffer(content, ">u4", rank, offset=4).tolist()
    if 0 in shape:
        raise UserError(f"{path} is empty: its header gives the shape {shape}")
    if len(content) - header != math.prod(shape):
        raise UserError(
            f"{path} holds {len(content) - header:,} values, but its header gives the shape {shape}"
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape), str(path)


def _read_idx_part(folder: Path, image_name: str, label_name: str) -> Part:
    images, image_source = _read_idx(folder, image_name, 3)
    labels, label_source = _read_idx(folder, label_name, 1)
    return Part(images[:, None], labels, image_source, label_source)


def _read_npz(path: Path, splits: tuple[str, ...]) -> list[Part]:
    keys = [f"{letter}_{split}" for split in splits for letter in "xy"]
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is not a .npz file, or is cut short; for IDX files give the folder"
        )
    try:
        with np.load(path, allow_pickle=False) as archive:
            if missing := [key for key in keys if key not in archive]:
                raise UserError(f"{path} has no {', '.join(missing)}, only {archive.files[:8]}")
            arrays = {key: archive[key] for key in keys}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read as plain arrays: {error}") from None
    for key, values in arrays.items():
        if values.dtype.kind not in "biuf":
            raise UserError(f"{key} of {path} must be numbers, got {values.dtype}")
        if not values.size:
            raise UserError(f"{key} of {path} is empty")

    def part(x: str, y: str) -> Part:
        sources = f"{x} of {path}", f"{y} of {path}"
        return Part(_pixels(arrays[x], sources[0]), _indices(arrays[y], sources[1]), *sources)

    return [part(f"x_{split}", f"y_{split}") for split in splits]


def _pixels(images: np.ndarray, source: str) -> np.ndarray:
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise UserError(
            f"{source} must be [N, H, W], or [N, H, W, C] with 1 or 3 channels,"
            f" got {list(images.shape)}"
        )
    lowest, highest = images.min(), images.max()
    if not 0 <= lowest <= highest <= 255:
        raise UserError(f"{source} runs from {lowest} to {highest}, not within 0 to 1 or 0 to 255")
    if highest <= _OVERSHOOT:
        images = images.clip(max=1) * np.float32(255)
    return images if images.dtype == np.uint8 else np.rint(images).astype(np.uint8)


def _indices(labels: np.ndarray, source: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or not np.isfinite(labels).all() or (labels % 1).any():
        raise UserError(f"{source} must be whole numbers [N], or one-hot [N, classes]")
    return labels


def _visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))


def _read_folders(splits: list[Path], progress: Progress) -> tuple[list[Part], list[Label]]:
    """The first of `splits` names the classes."""
    from . import pictures  # Only this format pays for importing Pillow.

    def listing(split: Path) -> list[tuple[Path, str]]:
        folders = (folder for folder in _visible(split) if folder.is_dir())
        if not (found := [(path, folder.name) for folder in folders for path in below(folder)]):
            raise UserError(f"{split} must hold a folder of pictures for each class")
        return found

    def below(folder: Path) -> list[Path]:
        entries = (below(p) if p.is_dir() else [p] for p in _visible(folder))
        return [path for paths in entries for path in paths if pictures.is_picture(path)]

    listings = [listing(split) for split in splits]
    labelled = [item for found in listings for item in found]
    # Numbered folders keep their order: 2 comes before 10.
    names = {name for _, name in listings[0]}
    ordered = sorted(names, key=lambda n: (int(n) if n.isdecimal() else math.inf, n))
    if unknown := [name for _, name in labelled if name not in names]:
        raise UserError(f"{splits[-1] / unknown[0]} is a class with no training pictures")
    images = pictures.read_alike([path for path, _ in labelled], progress)
    labels = np.array([ordered.index(name) for _, name in labelled])
    ends = np.cumsum([len(found) for found in listings[:-1]], dtype=int)
    parts = zip(np.split(images, ends), np.split(labels, ends), map(str, splits), strict=True)
    return [Part(x, y, source, source) for x, y, source in parts], list(ordered)
