"""IDX files, as MNIST and its relatives are published."""

import contextlib
import functools
import gzip
import io
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import UserError
from .parts import Part, Parts, check_fits, role, upright

NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)-(?P<kind>images|labels)[-.]idx[123]-(ubyte|int)(\.gz)?"
)
# By the third and fourth bytes of a file. QMNIST's labels are the first of eight integers.
_TYPES = {"images": {(8, 3): "u1"}, "labels": {(8, 1): "u1", (12, 1): ">i4", (12, 2): ">i4"}}
_PIECE = 1 << 20

# One data set's files, by role and kind.
Files = dict[tuple[str, str], Path]


def sets_in(folder: Path) -> dict[str, Files]:
    """The data sets whose files are in `folder`, by the prefix of their names."""
    sets: dict[str, Files] = {}
    for entry in sorted(folder.glob("[!.]*idx[123]-*")):
        # Some archivers unpack each file into a folder of its own name.
        for path in sorted(entry.iterdir()) if entry.is_dir() else [entry]:
            if path.is_file() and (name := NAME.fullmatch(path.name)):
                key = role(name["split"]), name["kind"]
                sets.setdefault(name["prefix"], {}).setdefault(key, path)
    return sets


@contextlib.contextmanager
def unpacking(file: io.BufferedIOBase, source: object) -> Iterator[io.BufferedIOBase]:
    """A stream of the content, unzipped if it is gzipped: browsers unpack and keep the name."""
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        yield gzip.GzipFile(fileobj=file) if packed else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{source} is cut short or damaged: {error}") from None


def _read(path: Path, kind: str) -> np.ndarray:
    with path.open("rb") as file, unpacking(file, path) as content:
        start = content.read(4)
        dtype = _TYPES[kind].get((start[2], start[3])) if start[:-2] == b"\0\0" else None
        if not dtype or len(sizes := content.read(4 * start[3])) < 4 * start[3]:
            raise UserError(f"{path} is not an IDX file of {kind}")
        shape = list(struct.unpack(f">{start[3]}I", sizes))
        if 0 in shape:
            raise UserError(f"{path} is empty: its header gives the shape {shape}")
        check_fits(shape, np.dtype(dtype).itemsize, path)
        values = np.empty(shape, dtype)
        rest = values.reshape(-1).view("u1").data
        while count := content.readinto(rest[:_PIECE]):
            rest = rest[count:]
        if len(rest) or content.read(1):
            amount = "fewer" if len(rest) else "more"
            raise UserError(f"{path} holds {amount} values than the {shape} that its header gives")
    return values


def _part(files: Files, split: str) -> Part:
    for kind in _TYPES:
        if (split, kind) not in files:
            there = next(path for (its, _), path in files.items() if its == split)
            wanted = re.sub(
                "(images|labels).*", f"{kind}-idx{3 if kind == 'images' else 1}-ubyte", there.name
            )
            raise UserError(f"{there.parent} has no {wanted}, gzipped or not")
    images, labels = files[split, "images"], files[split, "labels"]
    numbers = _read(labels, "labels")
    numbers = numbers.reshape(len(numbers), -1)[:, 0].astype(np.int64)
    return Part(
        upright(_read(images, "images")[:, None], images), numbers, str(images), str(labels)
    )


def parts(files: Files) -> Parts:
    return {split: functools.partial(_part, files, split) for split, _ in files}
