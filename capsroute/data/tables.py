"""CSV files with an image in each row, as Kaggle gives MNIST or as a spreadsheet saves it again."""

import contextlib
import csv
import functools
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .parts import Part, Parts, as_labels, as_pixels, by_role, channels_of_row, upright

SUFFIXES = (".csv", ".tsv")
_LABEL_TITLES = {"label", "labels", "class", "y", "target", "digit", "category"}
_INDEX_TITLES = {"", "id", "index", "unnamed: 0"}
# A line with fewer cells, before the table, is a title.
_NARROWEST = 16
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")

Rows = Iterator[tuple[int, list[str]]]


@contextlib.contextmanager
def _rows(path: Path) -> Iterator[Rows]:
    """The table's rows that are not blank, with their line numbers."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            # Beside either of the first two, commas are decimal.
            start = file.read(1 << 16)
            delimiter = next((d for d in ";\t" if start.count(d) >= _NARROWEST), ",")
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            rows = ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
            yield itertools.dropwhile(lambda row: sum(map(bool, row[1])) < _NARROWEST, rows)
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'{path} cannot be read ({error}); save it as "CSV UTF-8"') from None


class _Columns(NamedTuple):
    header: list[str] | None
    width: int
    label: int | None
    pixels: list[int]
    unused: list[str]  # titles


def _in_order(titles: dict[int, str]) -> list[int] | None:
    """The columns titled in one numbered form, such as pixel7 or 3x12, if they are an image."""
    forms = {k: re.sub(r"\d+", "0", title) for k, title in titles.items()}
    usual = statistics.mode(forms.values())
    found = [k for k in titles if forms[k] == usual]
    found.sort(key=lambda k: list(map(int, re.findall(r"\d+", titles[k]))))
    return found if len(found) >= _NARROWEST and channels_of_row(len(found)) else None


def _is_like_a_pixel(rows: list[list[str]], column: int, neighbour: int) -> bool:
    """A pixel never changes, or goes up and down with its neighbour. A label does neither."""
    pairs = [
        [row[k].strip() for k in (column, neighbour)]
        for row in rows
        if len(row) > max(column, neighbour)
    ]
    if not pairs or not all(_NUMBER.fullmatch(cell) for pair in pairs for cell in pair):
        return False
    own, other = np.array([_numbers(pair, "") for pair in pairs]).T
    return bool(np.ptp(own) == 0 or (np.ptp(other) > 0 and np.corrcoef(own, other)[0, 1] > 0.5))


def _columns(path: Path) -> _Columns | None:
    """What each column holds, or None if the file has no row as wide as an image."""
    with _rows(path) as rows:
        first = [row for _, row in itertools.islice(rows, 200)]
    if not first:
        return None
    titles = [cell.strip().lower() for cell in first[0]]
    used = [
        k
        for k in range(len(titles))
        if any(cell.strip() for row in first for cell in row[k : k + 1])
    ]
    width = used[-1] + 1
    inner = [titles[k] for k in used[2:-1]]
    # Pandas numbers the columns that have no names.
    counting = all(map(str.isdecimal, inner)) and set(np.diff(list(map(int, inner)))) == {1}
    header = counting or 2 * sum(bool(_NUMBER.fullmatch(title)) for title in inner) < len(inner)
    header |= any(titles[k] in _LABEL_TITLES - {"y"} for k in used)
    if header:
        used = [k for k in used if titles[k] not in _INDEX_TITLES]
    label = next((k for k in used if header and titles[k] in _LABEL_TITLES), None)
    others = {k: titles[k] for k in used if k != label}
    pixels = _in_order(others) if header and others else None
    if label is None and pixels:
        label = min(others.keys() - pixels, default=None)
    elif label is None and len(used) > 2 and not channels_of_row(len(used)):
        rest = first[header:]
        last = _is_like_a_pixel(rest, *used[:2]) and not _is_like_a_pixel(rest, used[-1], used[-2])
        label = used[-1] if last else used[0]
    others = {k: title for k, title in others.items() if k != label}
    pixels = pixels or list(others)
    unused = [first[0][k] for k in others.keys() - pixels]
    return _Columns(first[0] if header else None, width, label, pixels, unused)


def _numbers(cells: list[str], place: str) -> np.ndarray:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        if odd := [cell for cell in cells if not _NUMBER.fullmatch(cell.strip())]:
            raise UserError(f"{place} has {odd[0][:20]!r} where a pixel should be") from None
        return np.array([cell.replace(",", ".") for cell in cells], np.float32)


def _part(path: Path, columns: _Columns, label: int) -> Part:
    images, labels, named = [], [], []
    with _rows(path) as rows:
        for line, row in rows:
            if row == columns.header:
                continue
            if len(row) < columns.width or any(map(str.strip, row[columns.width :])):
                raise UserError(f"line {line} of {path} has {len(row)} cells, not {columns.width}")
            if not (name := row[label].strip()):
                raise UserError(f"line {line} of {path} has no label")
            labels.append(name)
            named += [] if _NUMBER.fullmatch(name) else [f"line {line} of {path} has {name[:20]!r}"]
            images.append(_numbers([row[k] for k in columns.pixels], f"line {line} of {path}"))
    if not images:
        raise UserError(f"{path} is empty")
    if 0 < 20 * len(named) < len(labels):
        raise UserError(f"{named[0]} as its label, among labels that are numbers")
    found = np.array([float(name.replace(",", ".")) for name in labels] if not named else labels)
    pixels = upright(as_pixels(np.stack(images), str(path)), path)
    return Part(pixels, as_labels(found, f"the labels of {path}"), str(path), str(path))


def parts(paths: list[Path], notes: list[str]) -> Parts:
    """Of the files that hold labelled images. Kaggle's test.csv and its sample answers do not."""
    readers = {}
    for path in paths:
        if (columns := _columns(path)) and columns.label is not None:
            readers[path.name] = functools.partial(_part, path, columns, columns.label)
            notes += [f"left out the column {title!r} of {path}" for title in columns.unused]
        else:
            notes.append(f"left out {path}, which has no {'labels' if columns else 'images'}")
    return {split: readers[name] for split, name in by_role(readers, paths[0].parent).items()}
