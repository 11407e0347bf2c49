"""Folders of pictures, and `predict`, `evaluate` and `report`."""

import os
import shutil
from pathlib import Path

import digits
import numpy as np
import pytest
import torch
from digits import complaint, output, train

from capsroute.cli import main
from capsroute.data import framing, sources
from capsroute.errors import UserError
from capsroute.training import evaluation, load_run

# The tests of the kernels must be collectable where only torch is installed.
Image = pytest.importorskip("PIL.Image")
pictures = pytest.importorskip("capsroute.data.pictures")

MNIST = framing.Framing(0, 20, (14.0, 14.0))
COLOURS = {"10": (200, 0, 0), "2": (0, 200, 0), "$blå [bold]$": (0, 0, 200)}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def colours():
    for split in ("train", "test"):
        for name, colour in COLOURS.items():
            (folder := Path("set", split, name)).mkdir(parents=True)
            for file in ("a.png", "b.JPG"):
                Image.new("RGB", (19, 17), colour).save(folder / file)
            for stray in (".DS_Store", "._a.png", "Thumbs.db", "../notes.txt", "../.DS_Store"):
                (folder / stray).write_bytes(b"stray")
    Path("set/train/.ipynb_checkpoints").mkdir()
    shutil.copytree("set/test/2", "set/train/2/@eaDir")


def test_folders_give_named_classes_and_skip_strays(colours):
    train, test, classes = sources.load("set")
    assert classes == ["2", "10", "$blå [bold]$"]
    assert train.images.shape == test.images.shape == (6, 3, 17, 19)
    assert train.labels.tolist() == test.labels.tolist() == [2, 2, 1, 1, 0, 0]
    assert train.images[::2, :, 0, 0].tolist() == [list(COLOURS[name]) for name in classes[::-1]]


def test_grey_folders_have_one_channel(colours):
    for path in Path("set").glob("*/*/[ab].*"):
        Image.new("RGB" if "a" in path.name else "L", (19, 17), "gray").save(path)
    assert sources.load("set").train.images.shape == (6, 1, 17, 19)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: Image.new("L", (5, 6)).save("set/test/2/a.png"), "set/test/2/a.png is 5×6"),
        (lambda: os.truncate("set/test/2/a.png", 50), "set/test/2/a.png: image file is trunc"),
        (lambda: os.truncate("set/test/2/a.png", 0), "set/test/2/a.png is not a picture"),
        (lambda: os.rename("set/test/2", "set/test/3"), "set/test/3 is a class with no training"),
        (lambda: os.rename("set/test", "set/val"), "no folder named test, and no t10k-images"),
        (lambda: os.rename("set/train", "set/Training"), "it holds Training, test"),
    ],
)
def test_bad_folders_are_named(colours, capsys, spoil, cause):
    spoil()
    assert cause in complaint(capsys, train("--data set"))


def test_colour_run_predicts_and_evaluates_by_name(colours, capsys):
    assert train("--data set --model cnn --epochs 12 --out run") == 0
    Image.new("RGB", (900, 500), (0, 0, 190)).save("large.jpg")
    Image.new("RGBA", (3, 3), (210, 0, 0, 255)).convert("P").save("small.png")
    found = output(capsys, "predict run large.jpg small.png")
    assert [item["label"] for item in found] == ["$blå [bold]$", "10"]
    assert main(["predict", "run", "large.jpg"]) == 0
    assert "$blå [bold]$" in capsys.readouterr().out
    shutil.copytree("set", "fewer", ignore=shutil.ignore_patterns("2", "train"))
    per_class = output(capsys, "evaluate run --data fewer")["per_class"]
    assert per_class == {"2": None, "10": 1, "$blå [bold]$": 1}
    assert "but run takes [3, 17, 19]" in complaint(
        capsys, main(["evaluate", "run", "--data=sample"])
    )
    assert "gone.png: No such file" in complaint(capsys, main(["predict", "run", "gone.png"]))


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


WRITERS = {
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
        prepared = pictures.prepare(Path("picture"), (1, 28, 28), MNIST)
        assert prepared.median() == 0
        assert torch.cosine_similarity(prepared.flatten() / 255, digit.flatten() / 255, 0) > 0.8


def test_a_test_digit_is_unchanged_even_if_moved_and_inverted():
    for digit in digits.sample().test.images[:2]:
        for shown in (digit, 255 - digit.roll(-2, 2)):
            Image.fromarray(shown[0].numpy()).save("digit.png")
            assert torch.equal(pictures.prepare(Path("digit.png"), (1, 28, 28), MNIST), digit)


def test_a_fine_pen_is_thickened():
    paper = np.full((400, 400), 255)
    paper[50:350, 100:102] = 0
    as_bytes(paper).save("one.png")
    widths = pictures.prepare(Path("one.png"), (1, 28, 28), MNIST)[0].sum(1) / 255
    assert widths.count_nonzero() == 20
    assert 1.5 < widths[14] < 3


def test_a_broad_stroke_along_the_edge_is_kept():
    seven = np.full((100, 60), 255)
    seven[:22] = seven[:, 20:40] = 0
    as_bytes(seven).save("seven.png")
    widths = (pictures.prepare(Path("seven.png"), (1, 28, 28), MNIST)[0] > 127).sum(1)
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
        pictures.prepare(Path("picture.tif"), (1, 28, 28), MNIST)


def test_a_dim_digit_is_brightened():
    digit = digits.sample().test.images[0]
    Image.fromarray(digit[0].numpy().astype("u2") << 4).save("12 bits.png")
    prepared = pictures.prepare(Path("12 bits.png"), (1, 28, 28), MNIST)
    assert prepared.max() == 255
    assert torch.cosine_similarity(prepared.flatten() / 255, digit.flatten() / 255, 0) > 0.8


def test_a_test_set_needs_no_training_set(capsys):
    digits.save()
    assert train("--out run --model cnn") == 0
    digits.save("alone.npz", x_train=None, y_train=None)
    assert output(capsys, "evaluate run --data alone.npz") == output(capsys, "evaluate run")


def test_evaluate_and_report_agree_with_the_model(capsys):
    digits.save()
    assert train("--out caps") == train("--out cnn --model cnn --validation 2") == 0
    found = output(capsys, "evaluate caps --rotations --device cpu")
    images, labels = sources.load("digits.npz").test
    right = load_run("caps").model(images / 255).lengths.argmax(1) == labels
    assert found["accuracy"] == found["by_angle"]["0"] == right.sum().item() / 13
    for label in labels.tolist():
        assert found["per_class"][str(label)] == right[labels == label].double().mean().item()
    assert list(found["by_angle"]) == list(map(str, evaluation.ANGLES))
    report = output(capsys, "report caps cnn --device cpu")
    assert report["by_angle"]["caps"] == found["by_angle"]
    names = "learning rotations confusion-1 reconstructions-1 dimensions-1 couplings-1 confusion-2"
    assert report["figures"] == [f"caps/figures/{name}.png" for name in names.split()]
    for path in report["figures"]:
        with Image.open(path) as figure:
            assert np.asarray(figure.convert("L")).std() > 10
