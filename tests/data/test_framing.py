"""Bringing a picture of a digit, as people have one, into a data set's frame."""

from pathlib import Path

import digits
import numpy as np
import pytest
import torch

from capsroute.data import framing
from capsroute.errors import UserError

# The tests of the kernels must be collectable where only torch is installed.
Image = pytest.importorskip("PIL.Image")
prepare = pytest.importorskip("capsroute.data.prediction").prepare

MNIST = framing.Framing(0, 20, (14.0, 14.0))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_framing_is_measured():
    images = digits.sample().train.images
    for background, shown in ((0, images), (255, 255 - images)):
        assert framing.measure(shown) == framing.Framing(background, 20, (14, 14))
    assert framing.measure(images.expand(-1, 3, -1, -1)) is None
    assert framing.measure(torch.randint(256, (9, 1, 28, 28), dtype=torch.uint8)) is None


def page(digit):
    """Ink from 0 to 1: the digit six times as large, in the corner of a wide page."""
    large = Image.fromarray(digit).resize((168, 168), Image.Resampling.BICUBIC)
    return np.pad(np.asarray(large) / 255, ((10, 130), (250, 20)))


def as_bytes(pixels):
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photograph(ink, path):
    """Blue ink on grainy paper in uneven light, with a speck, from a camera held on its side."""
    light = np.linspace(0.55, 0.95, ink.shape[1])[:, None]
    ink[280:283, 30:33] = 1
    grain = np.random.default_rng(0).normal(0, 4, (*ink.shape, 1))
    picture = as_bytes(light * (255 - ink[..., None] * [230, 220, 120]) + grain)
    exif = picture.getexif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(path, "JPEG", exif=exif)


def pencil(light):
    """Faint strokes, under light that falls off across the page or towards its corners."""

    def write(ink, path):
        y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in ink.shape), indexing="ij")
        as_bytes(light(x, y) * (235 - 70 * ink)).save(path, "JPEG")

    return write


def transparent(colour):
    def write(ink, path):
        picture = Image.new("RGB", ink.shape[::-1], colour)
        picture.putalpha(as_bytes(255 * ink))
        picture.save(path, "PNG")

    return write


def on_a_form(mark):
    """A pencilled digit in a box of a form, with what `mark` adds to the ink."""

    def write(ink, path):
        ink = 0.6 * ink[:190, 240:430]
        as_bytes(250 - 240 * np.maximum(ink, mark(*np.indices(ink.shape)))).save(path, "PNG")

    return write


WRITERS = {
    "a box's sliver": on_a_form(lambda y, x: x < 4),
    "a slanted sliver": on_a_form(lambda y, x: abs(y - 182 - x / 40) < 2),
    "a box's corner": on_a_form(lambda y, x: (x > 185) | (y < 3)),
    "a far speck": on_a_form(lambda y, x: (abs(x - 8) < 5) & (abs(y - 181) < 5)),
    "a faint grid": on_a_form(lambda y, x: 0.18 * ((x % 30 < 2) | (y % 30 < 2))),
    "scan": lambda ink, path: as_bytes(255 - 255 * ink).save(path, "PNG"),
    "framed": lambda ink, path: as_bytes(np.pad(255 - 255 * ink, 3)).save(path, "JPEG"),
    "cut close": lambda ink, path: (
        as_bytes(255 - 255 * ink).crop(as_bytes(255 * ink).getbbox()).save(path, "PNG")
    ),
    "chalk": lambda ink, path: as_bytes(40 + 200 * ink).save(path, "PNG"),
    "16 bits": lambda ink, path: Image.fromarray((6e4 - 5e4 * ink).astype("u2")).save(path, "PNG"),
    "CMYK": lambda ink, path: as_bytes(255 - 255 * ink).convert("CMYK").save(path, "JPEG"),
    "black on nothing": transparent("black"),
    "white on nothing": transparent("white"),
    "photograph": photograph,
    "slope": pencil(lambda x, y: 0.85 + 0.15 * x),
    "vignette": pencil(lambda x, y: 1 - 0.15 * (x**2 + y**2)),
    "plot": lambda ink, path: as_bytes(np.pad(255 * ink, 70, constant_values=255)).save(
        path, "PNG"
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_picture_of_a_digit_becomes_that_digit(kind):
    for digit in digits.sample().test.images[:5]:
        WRITERS[kind](page(digit[0].numpy()), "picture")
        prepared = prepare(Path("picture"), (1, 28, 28), MNIST)
        assert prepared.median() == 0
        assert torch.cosine_similarity(prepared.flatten() / 255, digit.flatten() / 255, 0) > 0.8


def test_a_test_digit_is_unchanged_even_if_moved_and_inverted():
    for digit in digits.sample().test.images[:2]:
        for shown in (digit, 255 - digit.roll(-2, 2)):
            Image.fromarray(shown[0].numpy()).save("digit.png")
            assert torch.equal(prepare(Path("digit.png"), (1, 28, 28), MNIST), digit)


def test_a_fine_pen_is_thickened():
    paper = np.full((400, 400), 255)
    paper[50:350, 100:102] = 0
    as_bytes(paper).save("one.png")
    widths = prepare(Path("one.png"), (1, 28, 28), MNIST)[0].sum(1) / 255
    assert widths.count_nonzero() == 20
    assert 1.5 < widths[14] < 3


def test_a_broad_stroke_along_the_edge_is_kept():
    seven = np.full((100, 60), 255)
    seven[:22] = seven[:, 20:40] = 0
    as_bytes(seven).save("seven.png")
    widths = (prepare(Path("seven.png"), (1, 28, 28), MNIST)[0] > 127).sum(1)
    assert widths[widths > 0].tolist() == [12] * 4 + [4] * 16


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.full((50, 50), 255, "u1"), "it is blank"),
        (np.random.default_rng(0).normal(np.linspace(160, 230, 99), 4, (99, 99)), "it is blank"),
        (digits.sample().test.images[0, 0].numpy() // 128, "it is blank, or too faint"),
        (np.eye(50, dtype="f4"), "32-bit pixels"),
        (np.eye(50, dtype="i4") * 255, "32-bit pixels"),
    ],
    ids=["white", "shaded", "0 and 1", "float32", "int32"],
)
def test_a_picture_with_nothing_to_go_by_is_refused(pixels, cause):
    (as_bytes if pixels.dtype == float else Image.fromarray)(pixels).save("picture.tif")
    with pytest.raises(UserError, match=rf"picture\.tif: {cause}"):
        prepare(Path("picture.tif"), (1, 28, 28), MNIST)


def test_a_dim_digit_is_brightened():
    digit = digits.sample().test.images[0]
    Image.fromarray(digit[0].numpy().astype("u2") << 4).save("12 bits.png")
    prepared = prepare(Path("12 bits.png"), (1, 28, 28), MNIST)
    assert prepared.max() == 255
    assert torch.cosine_similarity(prepared.flatten() / 255, digit.flatten() / 255, 0) > 0.8


@pytest.mark.parametrize("shape", [(1, 900), (900, 1), (1, 1), (2, 3)], ids=str)
@pytest.mark.parametrize(
    "frame", [MNIST, framing.Framing(0, 28), framing.Framing(255), None], ids=str
)
def test_a_sliver_of_a_picture_is_framed_or_refused(shape, frame):
    as_bytes(np.random.default_rng(0).choice([0, 255], shape, p=[0.2, 0.8])).save("thin.png")
    try:
        outcome = prepare(Path("thin.png"), (1, 28, 28), frame).shape
    except UserError as error:
        outcome = str(error)
    assert outcome in ((1, 28, 28), "cannot classify thin.png: it is blank, or too faint")
