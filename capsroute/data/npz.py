"""NumPy's .npz archives, with the keys of Keras, MedMNIST or the like. Nothing is unpickled."""

import functools
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ..errors import UserError
from .parts import Part, Parts, as_labels, as_pixels, by_role, check_fits, words

_IMAGES = {"x", "image", "images", "imgs", "data"}
_LABELS = {"y", "label", "labels", "target", "targets"}


def _array(path: Path, key: str) -> np.ndarray:
    source = f"{key} of {path}"
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            old = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                file
            )
            if dtype.hasobject:
                raise UserError(
                    f"{source} holds Python objects, which are not safe to load;"
                    " save plain arrays, with names as `.astype(str)`"
                )
            if 0 in shape:
                raise UserError(f"{source} is empty")
            check_fits(shape, dtype.itemsize, source)
            file.seek(0)
            return npy.read_array(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{source} cannot be read as a plain array: {error}") from None


def _part(path: Path, x: str, y: str) -> Part:
    sources = f"{x} of {path}", f"{y} of {path}"
    labels = as_labels(_array(path, y), sources[1])
    return Part(as_pixels(_array(path, x), sources[0]), labels, *sources)


def parts(path: Path, notes: list[str]) -> Parts:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except zipfile.BadZipFile:
        raise UserError(f"{path} is not a .npz file, or is cut short") from None
    labels = by_role(
        (key for key in keys if set(words(key)) & _LABELS and "names" not in words(key)), path
    )
    images = by_role(
        (key for key in keys if set(words(key)) & _IMAGES and key not in labels.values()), path
    )
    if not keys:
        raise UserError(f"{path} holds no arrays; if it is an archive of pictures, unpack it")
    if "train" in labels and "test" not in labels:
        images.pop("test", None)
    for split in {*images, *labels} if images else ["train"]:
        for letter, kind in (("x", images), ("y", labels)):
            if split not in kind:
                raise UserError(
                    f"{path} has no {letter}_{split} or the like, only {keys[:8]}".replace(
                        "_all", ""
                    )
                )
    if others := [key for key in keys if key not in (*images.values(), *labels.values())]:
        notes.append(f"left out the arrays {', '.join(others[:8])} of {path}")
    return {split: functools.partial(_part, path, images[split], labels[split]) for split in images}
