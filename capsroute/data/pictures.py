"""Reading picture files, as people have them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import UserError, extra

# Named, so that no file reaches a decoder that starts another program, as PostScript's does.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# By EXIF's orientation. Pillow's own way writes all tags out again, and fails on ill-typed ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each thread holds one picture at its full size.
_MOST_THREADS, _BATCH = 8, 16


def each[T](read: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    """The results in order, from several threads, which are never far ahead of the caller."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(paths), threads * _BATCH):
            some = paths[first : first + threads * _BATCH]
            # Of large pictures and odd tags. The filter holds for all threads.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                shares = list(
                    pool.map(
                        lambda share: [read(path) for path in share],
                        [some[k::threads] for k in range(threads)],
                    )
                )
            yield from (shares[k % threads][k // threads] for k in range(len(some)))


@functools.cache
def _with_heif() -> tuple[str, ...]:
    extra("pillow_heif", "heic", "a HEIC picture").register_heif_opener()
    return (*FORMATS, "HEIF")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(
            path, formats=_with_heif() if path.suffix.lower() in (".heic", ".heif") else FORMATS
        ) as file:
            yield file
    except UnidentifiedImageError:
        raise UserError(f"{path} is not a picture in one of {', '.join(FORMATS)}") from None
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        RuntimeError,
        UserError,
        Image.DecompressionBombError,
    ) as error:
        cause = str(getattr(error, "strerror", None) or error).strip()
        raise UserError(f"cannot read {path}: {cause}") from None


def _orientation(file: Image.Image) -> int:
    found = file.getexif().get(ExifTags.Base.Orientation)
    return found if isinstance(found, int) else 1


def size_of(path: Path) -> tuple[int, int]:
    """The height and width when upright. Pillow turns a TIFF by itself."""
    with _opened(path) as file:
        sideways = file.format != "TIFF" and _orientation(file) in range(5, 9)
        return file.size if sideways else (file.height, file.width)


def _flattened(picture: Image.Image) -> Image.Image:
    """What is transparent becomes white, or black behind light strokes."""
    pixels = np.asarray(picture)
    alpha = pixels[..., 3]
    shown = pixels[alpha >= max(1, alpha.max() // 2), :3]
    paper = "white"
    if len(shown) > 0 and alpha.min() < 255:
        strokes, light = len(shown) < 0.6 * alpha.size, np.median(shown) > 127
        # A picture that is mostly there brings its own paper, which its corners should match.
        paper = "black" if light == strokes else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, paper), picture)


def upright(path: Path, side: int) -> Image.Image:
    """An RGB picture. A JPEG is decoded at a fraction of its size, if that leaves `side` pixels."""
    with _opened(path) as picture:
        if picture.mode == "F" or (picture.mode, picture.format) == ("I", "TIFF"):
            raise ValueError("32-bit pixels have no set range; save it with 8 or 16 bits")
        picture.draft(None, (side, side))
        picture.load()
        if (turn := _TURNS.get(_orientation(picture))) is not None:
            picture = picture.transpose(turn)
        if picture.mode.startswith("I"):
            # convert() would clip 16 bits to 255, not scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = _flattened(picture.convert("RGBA"))
        return picture.convert("RGB")


def read(path: Path, size: tuple[int, ...]) -> np.ndarray:
    """Bytes [3, *size]: the whole picture, stretched if its proportions differ."""
    picture = upright(path, 2 * max(size))
    return np.asarray(
        picture.resize((size[1], size[0]), Image.Resampling.BILINEAR, reducing_gap=3)
    ).transpose(2, 0, 1)
