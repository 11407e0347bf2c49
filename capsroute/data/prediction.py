"""Any picture, made to look as a run's training images did."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from . import pictures, sizes
from .framing import Framing

# A photograph is reduced to this many times the model's side, or less, to look for its subject.
_WORKING_SCALE = 16


def prepare(path: Path, shape: tuple[int, ...], frame: Framing | None) -> Tensor:
    """Bytes of `shape`."""
    channels, size = shape[0], shape[1:]
    if not frame:
        return sizes.with_channels(torch.tensor(pictures.read(path, size))[None], channels)[0]
    from . import subject  # Only a framed run pays for importing SciPy.

    picture = pictures.upright(path, longest := _WORKING_SCALE * max(size))
    picture = picture.reduce(math.ceil(max(picture.size) / longest))
    try:
        framed = subject.in_frame(np.asarray(picture.convert("L"), np.float32), frame, size)
    except ValueError as error:
        raise UserError(f"cannot classify {path}: {error}") from None
    return torch.from_numpy(framed.round().clip(0, 255).astype(np.uint8))[None]
