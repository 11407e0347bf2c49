"""Reading picture files: for a data set as they are, and for a prediction as people have them."""

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..errors import UserError
from . import framing
from .formats import Progress

# Named, so that no file reaches a decoder that starts another program, as PostScript's does.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
# A photograph is reduced to this many times the model's side before its subject is looked for.
WORKING_SCALE = 16


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _open(path: Path, longest: int | None = None) -> Image.Image:
    """An upright RGBA picture, with no side over `longest`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=FORMATS) as file:
                if file.mode == "F" or (file.mode, file.format) == ("I", "TIFF"):
                    raise ValueError("32-bit pixels have no set range; save it with 8 or 16 bits")
                if longest:
                    file.draft(None, (longest, longest))
                picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):
            # convert() would clip 16 bits to 255, not scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        picture = picture.convert("RGBA")
    except UnidentifiedImageError:
        raise UserError(f"{path} is not a picture in one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    if longest:
        picture.thumbnail((longest, longest))
    return picture


def _flatten(picture: Image.Image) -> np.ndarray:
    """RGB [3, H, W]. What is transparent becomes white, or black behind light strokes."""
    pixels = np.asarray(picture)
    if (alpha := pixels[..., 3]).min() < 255:
        shown = pixels[alpha >= max(1, alpha.max() // 2), :3]
        paper = "white"
        if len(shown):
            strokes, light = len(shown) < 0.6 * alpha.size, np.median(shown) > 127
            # A picture that is mostly there brings its own paper, which its corners should match.
            paper = "black" if light == strokes else "white"
        pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, paper), picture))
    return pixels[..., :3].transpose(2, 0, 1)


def read_alike(paths: list[Path], progress: Progress) -> np.ndarray:
    """Pictures of one size as [N, C, H, W], with one channel if all are grey."""
    first = _open(paths[0])
    images = np.empty((len(paths), 3, first.height, first.width), np.uint8)
    grey = True
    for index, path in enumerate(paths):
        picture = _open(path)
        if picture.size != first.size:
            raise UserError(
                f"{path} is {picture.width}×{picture.height}, but {paths[0]} is"
                f" {first.width}×{first.height}; all pictures must have one size"
            )
        images[index] = image = _flatten(picture)
        grey = grey and bool((image == image[0]).all())
        progress("Pictures", index + 1, len(paths))
    return images[:, :1] if grey else images


def prepare(path: Path, shape: tuple[int, ...], frame: framing.Framing | None) -> Tensor:
    """Any picture as bytes of `shape`, looking as the training images did."""
    channels, size = shape[0], shape[1:]
    image = torch.tensor(_flatten(_open(path, WORKING_SCALE * max(size))), dtype=torch.float32)
    if channels == 1:
        image = torch.tensordot(torch.tensor([0.299, 0.587, 0.114]), image, 1)[None].round()
    try:
        image = framing.apply(frame, image[0], size)[None] if frame else framing.resize(image, size)
    except ValueError as error:
        raise UserError(f"cannot classify {path}: {error}") from None
    return image.round().to(torch.uint8)
