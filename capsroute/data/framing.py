"""How a data set frames its subjects, and bringing a picture into that frame.

MNIST's digits are light on black, fitted to 20 pixels and centred by mass. Fashion-MNIST's clothes
are light on black, fitted to 28 and centred by their box. Both are measured here, not looked up.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# In grey levels: a picture with no stronger ink is blank.
FAINTEST = 8
# Fainter than this share of the strongest ink is the paper's grain.
GRAIN = 0.2
# A pen's width, as a share of a digit's longer side, to which finer lines are thickened.
STROKE = 0.11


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


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(images[None], size, mode="bilinear", antialias=True)[0]


def _dilate(image: Tensor, radius: int) -> Tensor:
    """The largest value within `radius` of each pixel: down the columns, then along the rows."""
    for _ in range(2):
        padded = F.pad(image.contiguous(), (0, 0, radius, radius), value=-torch.inf)
        image = padded.unfold(0, 2 * radius + 1, 1).amax(2).T
    return image


def _erode(image: Tensor, radius: int) -> Tensor:
    return -_dilate(-image, radius)


def _unframe(picture: Tensor) -> Tensor:
    """Cut off a frame or margin of another shade, as screenshots, scans and plots have."""
    panel = (picture - _border(picture).median()).abs() > 64
    box = []
    for profile in _profiles(panel):
        first, last = (2 * profile >= profile.max()).nonzero()[[0, -1], 0].tolist()
        # A shadow reaches the picture's edge, and a stroke is narrow.
        if first == 0 or last == len(profile) - 1 or last - first <= max(16, len(profile) // 3):
            return picture
        # One pixel more takes the frame's blurred edge too.
        box.append(slice(first + 1, last))
    filled, inside = panel[tuple(box)].float(), picture[tuple(box)]
    # A panel is a rectangle, and filled but for the subject on it.
    is_panel = _border(filled).mean() > 0.9 and filled.mean() > 0.6
    return inside if is_panel and inside.max() - inside.min() > 64 else picture


def _unshade(light: Tensor) -> Tensor:
    """Strokes, without the paper and its shadows."""
    radius = max(light.shape) // 6
    # An opening removes the strokes. With the edges repeated, it follows a slope up to them.
    padded = F.pad(light[None], [radius] * 4, "replicate")[0]
    paper = _dilate(_erode(padded, radius), radius)[(slice(radius, -radius or None),) * 2]
    # It runs along the bottom of the paper's noise.
    noise = (light - paper).quantile(0.25)
    strokes = light - paper - noise
    strongest = strokes.max()
    if strongest < FAINTEST + 3 * noise:
        return torch.zeros_like(light)
    # It leaves a stroke along the picture's edge, told from a shadow by being sharp and dark.
    sharp = (paper - _erode(paper, 1 + radius // 4)).max() > strongest / 2
    as_dark = light > light.flatten()[strokes.argmax()] - strongest / 4
    rise = light - _erode(paper, 2 * radius)
    return rise.where(sharp & as_dark & (rise - strokes > 0.75 * strongest), strokes)


def _lift_ink(light: Tensor, strokes: bool) -> Tensor:
    """What stands out of the background, from 0 to 1."""
    ink = _unshade(light) if strokes else light - _border(light).median()
    if ink.max() < FAINTEST:
        raise ValueError("it is blank, or too faint")
    grain = GRAIN if strokes else GRAIN / 4
    return F.threshold(ink / ink.max(), grain, 0)


def _crop(ink: Tensor) -> Tensor:
    """The box around the ink, without specks that lie far from the rest."""
    places = ink.nonzero().float()
    distances = (places - places.median(0).values).norm(dim=1)
    near = places[distances <= 2.5 * distances.quantile(0.8)].long()
    (top, left), (bottom, right) = near.amin(0), near.amax(0)
    return ink[top : bottom + 1, left : right + 1]


def _thicken(ink: Tensor) -> Tensor:
    solid = F.pad((ink > 0.4).float(), [1] * 4)
    outline = solid.diff(dim=0).abs().sum() + solid.diff(dim=1).abs().sum()
    width = float(2 * solid.sum() / outline.clamp(min=1))
    radius = int((STROKE * max(ink.shape) - width) / 2)
    return _dilate(F.pad(ink, [radius] * 4), radius) if radius > 0 else ink


def apply(framing: Framing, picture: Tensor, size: tuple[int, ...]) -> Tensor:
    """A grey picture [h, w], from 0 to 255, as the data set would have held it at `size`."""
    if framing.centre:
        picture = _unframe(picture)
    paper = _border(picture).median()
    light = 255 - picture if paper - picture.min() > picture.max() - paper else picture
    if framing.extent is None:
        return (resize(light[None], size)[0] - framing.background).abs()
    clean = light.shape == size and _border(light).median() == 0 and light.max() > 127
    if clean and abs(_extents(light > 0) - framing.extent) <= 1:
        # As large as the data set's own images: resampling would only blur it.
        subject = light
    else:
        ink = _crop(_lift_ink(light, strokes=framing.centre is not None))
        ink = _thicken(ink) if framing.centre else ink
        scale = framing.extent / max(ink.shape)
        subject = resize(ink[None], tuple(max(1, round(scale * side)) for side in ink.shape))[0]
        subject = 255 * subject / subject.max()
    if framing.centre:
        offsets = (torch.tensor(framing.centre) - _centres(subject)).round().long().tolist()
    else:
        offsets = [(whole - part) // 2 for whole, part in zip(size, subject.shape, strict=True)]
    (top, left), (h, w) = offsets, subject.shape
    placed = F.pad(subject, (left, size[1] - w - left, top, size[0] - h - top))
    return (placed - framing.background).abs()
