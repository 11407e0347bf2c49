"""Which format a path holds."""

from pathlib import Path

from ..errors import UserError
from . import folders, idx, npz, tables
from .parts import Parts, role


def _of_file(path: Path, notes: list[str]) -> Parts:
    if name := idx.NAME.fullmatch(path.name):
        return idx.parts(idx.sets_in(path.parent)[name["prefix"]])
    if path.suffix.lower() not in tables.SUFFIXES:
        return npz.parts(path, notes)
    if not (found := tables.parts([path], notes)):
        raise UserError(f"{path} must have a label and the pixels of a square image in each row")
    return {"all": found.popitem()[1]}


def _of_folder(path: Path, notes: list[str]) -> Parts:
    for places in ([path], [path / "raw", *sorted(path.glob("*MNIST/raw"))]):
        sets = [files for place in places for files in idx.sets_in(place).values()]
        if len(sets) > 1:
            choices = " or ".join(str(min(files.values())) for files in sets)
            raise UserError(f"{path} holds several data sets; name a file of one: {choices}")
        if sets:
            return idx.parts(sets[0])
    entries = folders.visible(path)
    sheets = [entry for entry in entries if entry.suffix.lower() in tables.SUFFIXES]
    if not sheets and (inner := folders.wrapped(path)) and role(inner.name) == "all":
        return _of_folder(inner, notes)
    remarks: list[str] = []
    if sheets and (found := tables.parts(sheets, remarks)):
        notes += [
            *remarks,
            *(f"left out the folder {folder}" for folder in folders.subfolders(path)),
        ]
        return found
    if not (found := folders.parts(path, notes)):
        held = ", ".join(entry.name for entry in entries[:6]) or "nothing"
        raise UserError(
            f"{path} has no folder of pictures for each class, no IDX files and no CSV file of"
            f" labelled images; it holds {held}"
        )
    return found


def parts(path: Path, notes: list[str]) -> Parts:
    """The readers of a data set. `notes` gets a line for whatever they leave out."""
    return (_of_folder if path.is_dir() else _of_file)(path, notes)
