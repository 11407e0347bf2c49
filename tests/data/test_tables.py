"""CSV files, as Kaggle gives them and as a spreadsheet saves them again."""

from pathlib import Path

import digits
import numpy as np
import pytest

from capsroute.data import sources
from capsroute.errors import UserError

ARRAYS = digits.arrays()
TITLES = ["label", *(f"pixel{k}" for k in range(17 * 17))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()


def rows(split):
    x, y = ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"]
    return np.column_stack([y, x.reshape(len(x), -1)]).astype(str).tolist()


def text(table, delimiter=",", end="\n", cell="{}"):
    return "".join(delimiter.join(map(cell.format, row)) + end for row in table)


SAVED = {
    "with a header": lambda table: text([TITLES, *table]),
    "without": text,
    "by a spreadsheet": lambda table: "\ufeff" + text([TITLES, *table], end="\r\n"),
    "in Germany": lambda table: "sep=;\n" + text(table, ";", cell="{},00"),
    "with tabs": lambda table: text([TITLES, *table], "\t"),
    "quoted": lambda table: text([TITLES, *table], cell='"{}"'),
    "with empty cells around": lambda table: (
        "Digits,,,\n\n" + text([TITLES, *table, [""] * 290], end=",,\n")
    ),
    "by pandas": lambda table: text(
        [["", *range(290)], *([k, *row] for k, row in enumerate(table))]
    ),
    "with sorted columns and a remark": lambda table: text(
        [*(row[k] for k in np.argsort(TITLES)), "seen"] for row in [TITLES, *table]
    ),
    "with the class last": lambda table: text([*row[1:], row[0]] for row in [TITLES, *table]),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_it_is_saved(way):
    for split in ("train", "test"):
        Path(f"set/mnist_{split}.csv").write_bytes(SAVED[way](rows(split)).encode())
    dataset = sources.load("set")
    for read, written in zip((*dataset.train, *dataset.test), ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(read.squeeze().numpy(), written)


@pytest.mark.parametrize("header", [[], [[*TITLES[1:], "diagnosis"]]], ids=["bare", "titled"])
def test_a_last_column_of_labels_beside_bright_pixels(header):
    table = [
        [*(max(250 - k % 5 - int(x), 0) for x in row[1:]), k % 2]
        for k, row in enumerate(rows("train"))
    ]
    Path("set.csv").write_text(text([*header, *table]))
    assert sources.load("set.csv").classes == [0, 1]


def test_a_competitions_unlabelled_files_are_named_and_left_out():
    Path("set/train.csv").write_text(text([TITLES, *rows("train"), *rows("test")]))
    Path("set/test.csv").write_text(text(row[1:] for row in [TITLES, *rows("test")]))
    Path("set/sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    dataset = sources.load("set")
    assert len(dataset.train.labels) + len(dataset.test.labels) == 34
    assert dataset.notes[:2] == [
        "left out set/sample_submission.csv, which has no images",
        "left out set/test.csv, which has no labels",
    ]
    assert sources.load("set/train.csv").checksum() == dataset.checksum()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda row: row[:-9], "line 4 of set.csv has 281 cells, not 290"),
        (lambda row: [*row, "5"], "line 4 of set.csv has 291 cells"),
        (lambda row: [*row[:-1], "n/a"], "line 4 of set.csv has 'n/a' where a pixel should be"),
        (lambda row: ["", *row[1:]], "line 4 of set.csv has no label"),
        (lambda row: ["#N/A", *row[1:]], "line 4 of set.csv has '#N/A' as its label"),
        (lambda row: [*row[:-1], "300"], "runs from 0.0 to 300.0"),
        (lambda row: ["\xe9", *row[1:]], 'save it as "CSV UTF-8"'),
    ],
)
def test_a_bad_row_is_named(spoil, cause):
    table = [TITLES, *rows("train")]
    table[3] = spoil(table[3])
    Path("set.csv").write_text(text(table), "latin-1")
    with pytest.raises(UserError, match=cause):
        sources.load("set.csv")
