"""Finding the one subject of a grey picture, as connected pieces of ink, and framing it."""

import numpy as np
from PIL import Image
from scipy import ndimage

from .framing import Framing

# In grey levels: a picture with no stronger ink is blank.
FAINTEST = 8
# As shares of the strongest ink: the paper's grain, and the most that a faint grid may have.
GRAIN, GRID = 0.2, 0.4
# As a share of the picture: the band along its edges in which a piece of a form's box may lie.
BAND = 0.12
# As shares of the subject's longer side: the widest gap between its pieces, and a pen's width.
GAP, STROKE = 0.25, 0.11

_TOUCHING = np.ones((3, 3))


def _paper(picture: np.ndarray) -> float:
    return float(np.median(np.concatenate([picture[[0, -1]].ravel(), picture[:, [0, -1]].ravel()])))


def _box(marked: np.ndarray) -> tuple[slice, ...]:
    return ndimage.find_objects(marked.astype(np.uint8))[0]


def _resized(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def _without_margin(picture: np.ndarray) -> np.ndarray:
    """Screenshots, scans and plots show a panel of another shade: a rectangle, with holes in it."""
    pieces, count = ndimage.label(np.abs(picture - _paper(picture)) > np.ptp(picture) / 2)
    if count == 0:
        return picture
    panel = pieces == np.bincount(pieces.ravel())[1:].argmax() + 1
    inside = panel[box := _box(panel)][1:-1, 1:-1]
    filled = ndimage.binary_fill_holes(inside).mean() if inside.size else 0
    is_panel = filled > 0.98 and filled > inside.mean() > 0.6
    return picture[box][1:-1, 1:-1] if is_panel else picture


def _strokes(light: np.ndarray) -> np.ndarray:
    """What is too narrow to be the paper or its shadows."""
    reach = max(light.shape) // 6
    # The first follows uneven light up to the edges. Only the second sees a stroke along one.
    padded = ndimage.white_tophat(np.pad(light, reach, "edge"), 2 * reach + 1)
    inner = padded[tuple(slice(reach, reach + n) for n in light.shape)]
    mirrored = ndimage.white_tophat(light, 3 * reach | 1, mode="reflect")
    # Both count from the bottom of the paper's noise.
    noise = float(np.quantile(inner, 0.25))
    if inner.max() < FAINTEST + 4 * noise:
        return np.zeros_like(light)
    # Unlike a dim corner, such a stroke is as dark as the others.
    as_dark = light > light.flat[inner.argmax()] - GRAIN * inner.max()
    return np.where(as_dark & (mirrored > inner.max() / 2), mirrored, inner) - noise


def _alone(ink: np.ndarray, level: float) -> np.ndarray:
    """The ink of the largest piece over `level` of the strongest, and of the pieces near it."""
    pieces, count = ndimage.label(ink > level * ink.max(), _TOUCHING)
    middle = tuple(slice(int(BAND * n), n - int(BAND * n)) for n in ink.shape)
    central = np.bincount(pieces[middle].ravel(), ink[middle].ravel(), count + 1)[1:]
    masses = np.bincount(pieces.ravel(), ink.ravel())[1:]
    main = (central if central.any() else masses).argmax()
    spans = np.array([[s.stop - s.start for s in box] for box in ndimage.find_objects(pieces)])
    # A sliver keeps to the picture's edge, and is longer there than the subject is.
    sliver = (central == 0) & (spans > spans[main]).any(1) & central.any()
    eligible = np.append(False, ~sliver & (masses > masses[main] / 100))[pieces]
    # Pieces join when they have each grown by half the gap.
    grown = ndimage.maximum_filter(eligible, int(GAP * spans[main].max()) | 1)
    groups, _ = ndimage.label(grown, _TOUCHING)
    kept = eligible & (groups == groups[pieces == main + 1][0])
    return np.where(ndimage.maximum_filter(kept, 3), ink, 0)


def _thickened(ink: np.ndarray) -> np.ndarray:
    solid = np.pad(ink > GRID * ink.max(), 1)
    outline = np.diff(solid, axis=0).sum() + np.diff(solid, axis=1).sum()
    radius = int((STROKE * max(ink.shape) - 2 * solid.sum() / outline) / 2)
    return ndimage.maximum_filter(np.pad(ink, radius), 2 * radius + 1) if radius > 0 else ink


def _subject(light: np.ndarray, extent: int, strokes: bool) -> np.ndarray:
    """Light on black, and `extent` pixels along its longer side."""
    ink = _strokes(light) if strokes else light - _paper(light)
    if ink.max() < FAINTEST:
        raise ValueError("it is blank, or too faint")
    grain = GRAIN if strokes else GRAIN / 4
    # The strongest ink may be a sliver's, so the grid's level is set once those are gone.
    for level in (grain, GRID) if strokes else (grain,):
        ink = _alone(ink, level)
    ink = np.where(ink > grain * ink.max(), ink, 0)
    ink = ink[_box(ink > 0)]
    ink = _thickened(ink) if strokes else ink
    subject = _resized(ink, tuple(max(1, round(extent * n / max(ink.shape))) for n in ink.shape))
    return 255 * subject / subject.max()


def in_frame(picture: np.ndarray, framing: Framing, size: tuple[int, ...]) -> np.ndarray:
    """A float32 picture [h, w], from 0 to 255, as the data set would have held it at `size`."""
    if framing.centre:
        picture = _without_margin(picture)
    paper = _paper(picture)
    light = 255 - picture if paper - picture.min() > picture.max() - paper else picture
    if framing.extent is None:
        return np.abs(_resized(light, size) - framing.background)
    # If it is just like the data set's own images, resampling would only blur it.
    clean = light.shape == size and _paper(light) == 0 and light.max() > 127
    if not clean or abs(max(light[_box(light > 0)].shape) - framing.extent) > 1:
        light = _subject(light, framing.extent, strokes=framing.centre is not None)
    if framing.centre:
        corner = np.rint(np.subtract(framing.centre, ndimage.center_of_mass(light)))
    else:
        corner = np.subtract(size, light.shape) // 2
    placed = ndimage.affine_transform(light, [1, 1], -corner, size, order=0)
    return np.abs(placed - framing.background)
