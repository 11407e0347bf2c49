"""People's data sets in each format, and downloads from a server on the loopback address."""

import gzip
import hashlib
import http.server
import os
import struct
import threading
import tracemalloc
import zipfile
from pathlib import Path

import digits
import numpy as np
import pytest
import torch
from digits import complaint, idx, train

from capsroute.data import download, sizes, sources
from capsroute.data.download import IDX_FILES as FILES
from capsroute.errors import UserError

IDX_FILES = list(FILES)
ARRAYS = digits.arrays()
X, Y = ARRAYS["x_train"], ARRAYS["y_train"]
CONTENTS = dict(zip(IDX_FILES, map(idx, ARRAYS.values()), strict=True))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_digits(dataset):
    for read, written in zip((*dataset.train, *dataset.test), ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(read.squeeze().numpy(), written)


def write_idx(folder, spell=str, pack=bytes):
    Path(folder).mkdir(parents=True)
    for name, content in CONTENTS.items():
        Path(folder, spell(name)).write_bytes(pack(content))


def test_sample_is_the_start_of_mnist():
    train, test, classes, *_ = digits.sample()
    assert (train.images.shape, test.images.shape) == ((5000, 1, 28, 28), (1000, 1, 28, 28))
    assert train.labels[:5].tolist() + test.labels[:5].tolist() == [5, 0, 4, 1, 9, 7, 2, 1, 0, 4]
    assert classes == list(range(10))


def test_a_name_wins_over_a_path():
    write_idx("sample")
    assert len(sources.load("sample").train.labels) == 5000
    assert_is_the_digits(sources.load(sources.absolute("./sample")))


@pytest.mark.parametrize(
    ("folder", "spell", "pack"),
    [
        ("set", "{}.gz".format, gzip.compress),
        ("set", "{}.gz".format, bytes),
        ("set", lambda name: name.replace("-idx", ".idx"), bytes),
        ("set/raw", str, bytes),
        ("set/MNIST/raw", str, bytes),
        ("set/FashionMNIST/raw", str, bytes),
    ],
)
def test_idx_as_it_is_found(folder, spell, pack):
    write_idx(folder, spell, pack)
    assert_is_the_digits(sources.load("set"))


def test_two_data_sets_in_one_folder_are_not_guessed_between():
    write_idx("set/MNIST/raw")
    write_idx("set/KMNIST/raw")
    with pytest.raises(UserError, match=r"name a file of one: set/KMNIST/raw/.* or set/MNIST/raw/"):
        sources.load("set")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (0, None, "has no train-images"),
        (0, b"<html>", "not an IDX file"),
        (0, idx(X)[:-1], "header gives"),
        (0, idx(X)[:4] + b"\xff" * 12, "header gives"),
        (0, idx(X[:0]), "is empty"),
        (0, gzip.compress(idx(X))[:-9], "cut short"),
        (0, idx(X[:19]), "19 images"),
        (1, idx([*Y[:-1], 200]), "label 200 just once, which is out of range"),
        (0, idx(X) + b"!", "more values than"),
        (3, idx([10] * 13), "the class 10, which is not one of the training"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx_is_named_before_a_run_is_made(capsys, file, content, cause):
    write_idx("set")
    path = Path("set", IDX_FILES[file])
    path.unlink() if content is None else path.write_bytes(content)
    line = complaint(capsys, train("--data set"))
    assert cause in line
    assert path.name in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (lambda x: x, lambda y: y),
        (lambda x: x[..., None] / 255, lambda y: y[:, None]),
        (lambda x: x[:, None].astype("float32"), lambda y: np.eye(10)[y]),
        (lambda x: np.asfortranarray(x.astype(">i4")), lambda y: y.astype(float)),
    ],
)
def test_npz_as_it_is_saved(images, labels):
    digits.save(**{key: (images if "x" in key else labels)(v) for key, v in ARRAYS.items()})
    assert_is_the_digits(sources.load("digits.npz"))


@pytest.mark.parametrize("top", [1, 1.000001, 1.02])
def test_each_part_of_an_npz_has_its_own_scale_and_may_overshoot(top):
    digits.save(x_train=np.where(X == 255, top, X / 255))
    assert_is_the_digits(sources.load("digits.npz"))


def test_idx_unpacked_into_folders_of_their_own():
    write_idx("flat")
    for name in IDX_FILES:
        os.renames(f"flat/{name}", f"set/{name}/{name}")
    assert_is_the_digits(sources.load("set"))


@pytest.mark.parametrize("prefix", ["emnist-letters-", "qmnist-"])
def test_idx_with_a_prefix(prefix):
    Path("set").mkdir()
    for split in ("train", "test"):
        x, y = ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"]
        labels = "idx1-ubyte", idx(y)
        if prefix == "qmnist-":
            rows = np.stack([y] + [y + 300] * 7, 1).astype(">i4")
            labels = "idx2-int", struct.pack(">HBB2I", 0, 12, 2, *rows.shape) + rows.tobytes()
        images = idx(x.swapaxes(1, 2) if "emnist" in prefix else x)
        Path(f"set/{prefix}{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path(f"set/{prefix}{split}-labels-{labels[0]}").write_bytes(labels[1])
    assert_is_the_digits(sources.load("set"))
    Path("set/other-train-images-idx3-ubyte").write_bytes(idx(X))
    with pytest.raises(UserError, match="several data sets"):
        sources.load("set")
    assert_is_the_digits(sources.load(f"set/{prefix}test-images-idx3-ubyte.gz"))


def test_a_file_that_outgrows_its_header_is_not_unpacked():
    write_idx("set")
    Path("set", IDX_FILES[0]).write_bytes(
        gzip.compress(idx(X)) + 300 * gzip.compress(bytes(1 << 20))
    )
    tracemalloc.start()
    with pytest.raises(UserError, match="more values than"):
        sources.load("set")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_an_array_too_large_for_memory_is_refused_from_its_header():
    digits.save(x_train=None)
    with zipfile.ZipFile("digits.npz", "a") as archive, archive.open("x_train.npy", "w") as file:
        header = dict(descr="|u1", fortran_order=False, shape=(21, 10**6, 10**6))
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=r"x_train of digits\.npz is too large"):
        sources.load("digits.npz")


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "X_train Y_train X_test Y_test",
        "trainX trainY validX validY",
    ],
)
def test_npz_with_other_keys_and_flat_rows(keys):
    arrays = [x.reshape(len(x), -1) for x in ARRAYS.values()]
    np.savez("set.npz", **dict(zip(keys.split(), arrays, strict=True)), extra=[1])
    assert_is_the_digits(dataset := sources.load("set.npz"))
    assert dataset.notes == ["left out the arrays extra of set.npz"]


@pytest.mark.parametrize("axis", [1, 3], ids=["planes", "pixels"])
def test_flat_colour_rows_in_either_order(axis):
    np.savez("set.npz", x=np.stack([X, X // 2, 255 - X], axis).reshape(21, -1), y=Y % 2)
    images = sources.load("set.npz").train.images
    assert torch.equal(images[:, 2], 255 - images[:, 0])


@pytest.mark.parametrize("kind", [str, bytes])
def test_npz_with_names_as_labels(kind):
    names = np.array(["odd", "even"]).astype(kind)
    digits.save(y_train=names[1 - Y % 2], y_test=names[1 - ARRAYS["y_test"] % 2])
    dataset = sources.load("digits.npz")
    assert (dataset.classes, dataset.train.labels.tolist()) == (["even", "odd"], (Y % 2).tolist())


def test_numbers_with_gaps_are_classes_by_themselves():
    digits.save(y_train=100 * (1 + Y % 2), y_test=[200] * 13)
    dataset = sources.load("digits.npz")
    assert (dataset.classes, dataset.test.labels.tolist()) == ([100, 200], [1] * 13)


def test_test_images_without_labels_are_named_and_left_out():
    digits.save(y_test=None)
    assert sources.load("digits.npz").notes[0] == "left out the arrays x_test of digits.npz"


def test_a_validation_set_is_measured(capsys):
    digits.save(x_val=X[:4], y_val=Y[:4])
    (epoch,) = digits.output(capsys, f"train {' '.join(digits.QUICK)} --model cnn")["epochs"]
    assert 4 * epoch["validation_accuracy"] in range(5)


def test_a_set_with_no_split_gets_a_fixed_stratified_one():
    labels = np.repeat([0, 1, 2, 3], [50, 10, 2, 1])
    np.savez(
        "set.npz",
        images=np.arange(63, dtype="u1")[:, None, None] + np.zeros((4, 4), "u1") + 99,
        labels=labels,
    )
    dataset = sources.load("set.npz")
    assert dataset.test.labels.tolist() == [0] * 10 + [1] * 2 + [2]
    seen = torch.cat([dataset.train.images, dataset.test.images])[:, 0, 0, 0]
    assert sorted(seen.tolist()) == list(range(99, 162))
    assert dataset.checksum() == sources.load("set.npz").checksum()
    assert dataset.notes == ["set.npz has no test set, so 13 of its images are held out as one"]


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ([(28, 28)], (28, 28)),
        ([(64, 64)], (64, 64)),
        ([(100, 100)], (32, 32)),
        ([(8, 8)], (32, 32)),
        ([(30, 40), (3000, 4000), (9, 9)], (28, 37)),
        ([(1, 900)], (17, 64)),
    ],
)
def test_the_size_that_is_chosen(given, size):
    assert sizes.choose(given, smallest=17) == size


def test_colour_npz_has_its_channels_last():
    digits.save(
        **{key: np.stack([v, v // 2, 0 * v], -1) for key, v in ARRAYS.items() if "x" in key}
    )
    np.testing.assert_array_equal(sources.load("digits.npz").train.images[:, 1], X // 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(x_test=None), "has no x_test"),
        (dict(y_train=Y.astype(object)), "holds Python objects"),
        (dict(x_train=X.astype(str)), "must be numbers"),
        (dict(y_train=Y - 1), "has the label -1"),
        (dict(y_train=Y + 0.5), "whole numbers"),
        (dict(y_train=[*Y[:-1], 10**12]), "out of range"),
        (dict(y_train=0 * Y, y_test=[0] * 13), "only one class"),
        (dict(x_train=X.reshape(21, -1)[:, 1:]), "must be [N, H, W]"),
        (dict(x_train=X / 127.5 - 1), "runs from -1.0 to 1.0"),
        (dict(x_train=X * np.nan), "runs from nan"),
        (dict(x_train=X / 16), "is all but black: its brightest pixel is 16"),
        (dict(x_test=X[:0]), "is empty"),
        (dict(train_images=X), "has both x_train and train_images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_npz_is_named(capsys, changes, cause):
    digits.save(**changes)
    line = complaint(capsys, train())
    assert cause in line
    assert "digits.npz" in line


def test_cut_npz_is_named(capsys):
    digits.save()
    os.truncate("digits.npz", 3000)
    assert "digits.npz is not a .npz file, or is cut short" in complaint(capsys, train())


class Mirror(http.server.BaseHTTPRequestHandler):
    """The first part of a path says how to answer."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, manner, name = self.path.split("/")
        if manner == "gone":
            return self.send_error(404)
        if manner == "silent":
            return None
        body = gzip.compress(CONTENTS[name.removesuffix(".gz")] + b"!" * (manner == "changed"))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:50] if manner == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes `mnist` the tiny digits, on mirrors of the given manners. Gives the paths asked for."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    checksums = [hashlib.md5(content).hexdigest() for content in CONTENTS.values()]

    def serve(*manners):
        mirrors = [f"http://127.0.0.1:{server.server_port}/{manner}/" for manner in manners]
        monkeypatch.setattr(download, "SOURCES", {"mnist": download.Source(mirrors, checksums)})
        return server.asked

    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield serve
        server.shutdown()


def test_download_happens_once_with_progress(serve):
    asked, heard = serve("gone", "good"), {}
    assert_is_the_digits(sources.load("mnist", lambda name, *counts: heard.update({name: counts})))
    sizes = {path.name: path.stat().st_size for path in Path("capsroute/mnist").glob("t*")}
    assert heard == {name: (size, size) for name, size in sizes.items()}
    assert_is_the_digits(sources.load("mnist"))
    assert len(asked) == 8


@pytest.mark.parametrize(
    ("manner", "cause"),
    [("gone", "Not Found"), ("cut", "cut short"), ("changed", "checksum"), ("silent", "closed")],
)
def test_failed_download_says_what_to_do_and_leaves_nothing(serve, capsys, manner, cause):
    serve(manner)
    line = complaint(capsys, train("--data mnist"))
    assert all(
        part in line for part in (cause, os.path.abspath("capsroute/mnist"), "--data sample")
    )
    assert not list(Path("capsroute/mnist").glob("t*"))
    assert not Path("runs").exists()


def test_a_folder_filled_by_hand_is_used_and_checked(serve):
    asked = serve("gone")
    write_idx("capsroute/mnist")
    assert_is_the_digits(sources.load("mnist"))
    Path("capsroute/mnist", IDX_FILES[1]).write_bytes(idx(Y[::-1]))
    with pytest.raises(UserError, match=f"{IDX_FILES[1]} has the wrong checksum"):
        sources.load("mnist")
    assert not asked
