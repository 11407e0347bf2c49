"""People's data sets in each format, and downloads from a server on the loopback address."""

import gzip
import hashlib
import http.server
import os
import threading
from pathlib import Path

import digits
import numpy as np
import pytest
from digits import complaint, idx, train

from capsroute.data import download, sources
from capsroute.data.formats import IDX_FILES
from capsroute.errors import UserError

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
    train, test, classes = digits.sample()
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
    with pytest.raises(UserError, match="choose set/KMNIST/raw or set/MNIST/raw"):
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
        (1, idx([*Y[:-1], 200]), "label 200, which is out of range"),
        (2, idx(np.full((13, 18, 18), 255)), "test images of [1, 18, 18]"),
        (3, idx([10] * 13), "test label 10"),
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


def test_images_too_large_for_memory_are_refused(capsys):
    x = np.full((2, 3000, 3000), 255, "u1")
    digits.save(x_train=x, x_test=x, y_train=[0, 9], y_test=[0, 9])
    assert "too large: a model for [1, 3000, 3000] needs over" in complaint(capsys, train())


def test_colour_npz_has_its_channels_last():
    digits.save(
        **{key: np.stack([v, v // 2, 0 * v], -1) for key, v in ARRAYS.items() if "x" in key}
    )
    np.testing.assert_array_equal(sources.load("digits.npz").train.images[:, 1], X // 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(x_test=None), "has no x_test"),
        (dict(y_train=Y.astype(object)), "cannot be read as plain arrays"),
        (dict(y_train=Y.astype(str)), "must be numbers"),
        (dict(y_train=Y - 1), "has the label -1"),
        (dict(y_train=Y + 0.5), "whole numbers"),
        (dict(y_train=Y * 10**12), "out of range"),
        (dict(y_train=0 * Y, y_test=[0] * 13), "only one class"),
        (dict(x_train=X.reshape(21, -1)), "must be [N, H, W]"),
        (dict(x_train=X / 127.5 - 1), "runs from -1.0 to 1.0"),
        (dict(x_train=X * np.nan), "runs from nan"),
        (dict(x_train=X / 16), "is all but black: its brightest pixel is 16"),
        (dict(x_test=X[:0]), "is empty"),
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
