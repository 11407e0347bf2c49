"""Folders of pictures, as people have them."""

import itertools
import os
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from digits import COLOURS, complaint, train

from capsroute.cli import main
from capsroute.data import sources

# The tests of the kernels must be collectable where only torch is installed.
Image = pytest.importorskip("PIL.Image")
pictures = pytest.importorskip("capsroute.data.pictures")
pytestmark = pytest.mark.usefixtures("in_a_folder_with_colours")


def test_folders_give_named_classes_and_skip_strays():
    train, test, classes, *_, notes = sources.load("set")
    assert classes == ["2", "10", "$blå [bold]$"]
    assert train.images.shape == test.images.shape == (6, 3, 17, 19)
    assert train.labels.tolist() == test.labels.tolist() == [2, 2, 1, 1, 0, 0]
    assert train.images[::2, :, 0, 0].tolist() == [list(COLOURS[name]) for name in classes[::-1]]
    assert sorted(notes) == [
        f"left out files that are in no class's folder: set/{split}/notes.txt"
        for split in ("test", "train")
    ]


def test_grey_folders_have_one_channel():
    for path in Path("set").glob("*/*/[ab].*"):
        Image.new("RGB" if "a" in path.name else "L", (19, 17), "gray").save(path)
    assert sources.load("set").train.images.shape == (6, 1, 17, 19)


@pytest.mark.parametrize(
    "names", ["Training val", "TRAIN Valid", "seg_train validation", "training_set Testing"]
)
def test_splits_by_other_names(names):
    expected = sources.load("set").checksum()
    for old, new in zip(("train", "test"), names.split(), strict=True):
        os.renames(f"set/{old}", f"archive/set/{new}")
    assert sources.load("archive").checksum() == expected


@pytest.mark.parametrize("layout", ["{name}/{split}", "seg_{split}/seg_{split}/{name}"])
def test_splits_inside_classes_or_inside_one_more_folder(layout):
    expected = sources.load("set").checksum()
    for split, name in itertools.product(("train", "test"), COLOURS):
        os.renames(f"set/{split}/{name}", "other/" + layout.format(split=split, name=name))
    assert sources.load("other").checksum() == expected


@pytest.mark.parametrize("out", ["runs/1", "mine"])
def test_a_run_inside_its_data_is_no_class(monkeypatch, out):
    monkeypatch.chdir("set/train")
    assert train(f"--data . --model cnn --out {out}") == main(["report", out]) == 0
    assert main(["evaluate", out]) == 0


def test_classes_with_no_split_may_include_one_called_train():
    os.rename("set/train/2", "set/train/train")
    shutil.rmtree("set/train/train/@eaDir")
    dataset = sources.load("set/train")
    assert dataset.classes == ["10", "$blå [bold]$", "train"]
    assert (
        sorted(dataset.train.labels.tolist()) == sorted(dataset.test.labels.tolist()) == [0, 1, 2]
    )


def test_pictures_of_many_sizes_get_one_and_the_first_line_says_which(capsys):
    Image.new("RGB", (1900, 1700), COLOURS["2"]).save("set/train/2/b.JPG")
    Image.new("RGB", (900, 1), COLOURS["2"]).save("set/test/2/a.png")
    for options, size in (
        ("", "30×34"),
        ("--image-size 20", "20×20"),
        ("--image-size 18x40", "18×40"),
    ):
        assert train(f"--data set --model cnn {options}") == 0
        assert f"colour images resized to {size} " in capsys.readouterr().out.splitlines()[0]
    images = sources.load("set").train.images[4:].float()
    torch.testing.assert_close(
        images, torch.tensor([0.0, 200, 0])[:, None, None].expand_as(images), atol=2, rtol=0
    )


@pytest.mark.parametrize("target", [".", "..", "../..", "../10", "../../test", "/"])
def test_a_link_adds_no_picture_twice(target):
    os.symlink(target, "set/train/2/loop")
    dataset = sources.load("set")
    assert len(dataset.train.labels) == 6
    assert "left out links to folders that are read already: set/train/2/loop" in dataset.notes


def test_a_link_to_other_pictures_is_followed():
    os.rename("set/test/10", "elsewhere")
    os.symlink("../../elsewhere", "set/test/10")
    assert len(sources.load("set").test.labels) == 6


def test_heic_pictures_are_read_or_their_extra_is_named(capsys, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    Path("set/train/phone").mkdir()
    heif.from_pillow(Image.new("RGB", (19, 17), "white")).save("set/train/phone/IMG_1.HEIC")
    dataset = sources.load("set")
    assert (dataset.classes[-1], int(dataset.train.images[-1].min())) == ("phone", 255)
    pictures._with_heif.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert (
        "IMG_1.HEIC: a HEIC picture needs capsroute's heic extra: pip install pillow-heif"
        in complaint(capsys, train("--data set"))
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_its_tag_says(suffix, orientation):
    from PIL import ImageOps

    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype="u1"))
    (exif := picture.getexif())[0x0112] = orientation
    picture.save(path := Path(f"turned.{suffix}"), exif=exif)
    with Image.open(path) as file:
        expected = np.asarray(ImageOps.exif_transpose(file)).transpose(2, 0, 1)
    assert pictures.size_of(path) == expected.shape[1:]
    np.testing.assert_array_equal(pictures.read(path, expected.shape[1:]), expected)


def test_an_ill_typed_tag_does_not_matter():
    # Two entries: a turn to the right, and a resolution that is text.
    entries = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    Image.new("RGB", (10, 6)).save("odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries)
    assert pictures.upright(Path("odd.jpg"), 99).size == (6, 10)


def unreadable_class():
    Path("set/train/raw").mkdir()
    Path("set/train/raw/1.CR2").touch()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: os.truncate("set/test/2/a.png", 50), "cannot read set/test/2/a.png"),
        (lambda: os.truncate("set/test/2/a.png", 0), "set/test/2/a.png is not a picture"),
        (lambda: os.rename("set/test/2", "set/test/3"), "set/test has the class '3', which is not"),
        (lambda: os.rename("set/train", "set/other"), "has a test set, but no training set"),
        (lambda: shutil.copytree("set/train", "set/Training"), "has both Training and train"),
        (
            unreadable_class,
            "set/train/raw has no picture that can be read, only files such as .CR2",
        ),
    ],
)
def test_bad_folders_are_named(capsys, spoil, cause):
    spoil()
    assert cause in complaint(capsys, train("--data set")).replace(f"{Path.cwd()}/", "")
