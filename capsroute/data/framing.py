"""How a data set frames its subjects. subject.py brings a picture into that frame.

MNIST's digits are light on black, fitted to 20 pixels and centred by mass. Fashion-MNIST's clothes
are light on black, fitted to 28 and centred by their box. Both are measured here, not looked up.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Framing:
    """Grey subjects on a plain `background`, 0 or 255.

    `extent` is their longer side and `centre` their centre of mass, where these hardly vary.
    """

    background: int
    extent: int | None = None
    centre: tuple[float, float] | None = None


def _border(images: Tensor) -> Tensor:
    return torch.cat([images[..., [0, -1], :].flatten(-2), images[..., [0, -1]].flatten(-2)], -1)


def _profiles(images: Tensor) -> tuple[Tensor, Tensor]:
    return images.sum(-1), images.sum(-2)


def _centres(images: Tensor) -> Tensor:
    means = [(p * torch.arange(p.shape[-1])).sum(-1) / p.sum(-1) for p in _profiles(images)]
    return torch.stack(means, -1)


def _extents(inked: Tensor) -> Tensor:
    spans = [(p.cumsum(-1) > 0) & (p.flip(-1).cumsum(-1).flip(-1) > 0) for p in _profiles(inked)]
    return torch.maximum(*(span.sum(-1) for span in spans))


def measure(images: Tensor) -> Framing | None:
    """The framing of images [N, C, H, W] of bytes. Colour and scenes have none."""
    if images.shape[1] != 1:
        return None
    some = images[:: max(1, len(images) // 500), 0].float()
    background = 255 if _border(some).median() > 127 else 0
    some = (some - background).abs()
    some = some[some.amax((1, 2)) > 0]
    if not len(some) or (_border(some) < 8).float().mean() < 0.7:
        return None
    extents, centres = _extents(some > 0), _centres(some)
    extent = int(extents.median())
    if ((extents - extent).abs() <= 1).float().mean() < 0.9:
        return Framing(background)
    middle = centres.mean(0)
    if (centres - middle).abs().mean() > 0.4:
        return Framing(background, extent)
    # It is a pixel's middle or its edge; the rest is the noise of looking at only some images.
    row, column = ((2 * middle).round() / 2).tolist()
    return Framing(background, extent, (row, column))
