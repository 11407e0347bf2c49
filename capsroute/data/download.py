"""Fetching MNIST and Fashion-MNIST, once, into the user's cache."""

import hashlib
import http.client
import io
import os
import urllib.request
from pathlib import Path
from typing import NamedTuple

from .. import files
from ..errors import UserError
from . import idx
from .parts import Progress

TIMEOUT = 15
IDX_FILES = {
    f"{prefix}-{kind}-idx{rank}-ubyte": (split, kind)
    for split, prefix in (("train", "train"), ("test", "t10k"))
    for kind, rank in (("images", 3), ("labels", 1))
}


class Source(NamedTuple):
    """Where to ask, in turn, and the MD5 of each of IDX_FILES unpacked, as packing may differ."""

    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]


SOURCES = {
    "mnist": Source(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion-mnist": Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        (
            "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "9018921c3c673c538a1fc5bad174d6f9",
            "8181f5470baa50b63fa0f6fddb340f0a",
            "15d484375f8d13e6eb1aabb0c3f46965",
        ),
    ),
}


def _verify(file: io.BufferedIOBase, checksum: str, source: object) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with file, idx.unpacking(file, source) as content:
        while piece := content.read(1 << 20):
            digest.update(piece)
    if digest.hexdigest() != checksum:
        raise UserError(f"{source} has the wrong checksum")


def _get(url: str, progress: Progress) -> bytes:
    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
            total = response.length or 0
            while piece := response.read(1 << 16):
                content += piece
                progress(url.rpartition("/")[2], len(content), total)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"{url}: {getattr(error, 'reason', error)}") from None
    return bytes(content)


def _download(name: str, target: Path, checksum: str, progress: Progress) -> None:
    for mirror in SOURCES[name].mirrors:
        try:
            content = _get(mirror + target.name, progress)
            _verify(io.BytesIO(content), checksum, mirror + target.name)
        except UserError as error:
            cause = error
        else:
            return files.write_whole(target, content)
    raise UserError(
        f"cannot download {name} ({cause}); put its four IDX files in {target.parent},"
        " or use --data sample"
    )


def _find(folder: Path, file: str) -> Path | None:
    return idx.sets_in(folder).get("", {}).get(IDX_FILES[file])


def fetch(name: str, progress: Progress) -> Path:
    """The folder of a data set, with every file there and true to its checksum."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "capsroute", name)
    for file, checksum in zip(IDX_FILES, SOURCES[name].checksums, strict=True):
        if path := _find(folder, file):
            try:
                _verify(path.open("rb"), checksum, path)
            except UserError as error:
                raise UserError(f"{error}; delete it, and it is downloaded again") from None
            continue
        with files.locked(folder, wait=True):
            # Another rank may have fetched it meanwhile.
            if not _find(folder, file):
                _download(name, folder / f"{file}.gz", checksum, progress)
    return folder
