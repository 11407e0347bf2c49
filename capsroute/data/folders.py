"""Folders of pictures: a folder for each class, in a folder for each split or in none."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import UserError
from .parts import Part, Parts, by_role, role

SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".avif", ".heic", ".heif"),
}
# What systems and tools leave behind, in lower case.
_LITTER = (".", "__macosx", "@eadir", "thumbs.db", "desktop.ini")


def _is_our_output(path: Path) -> bool:
    """A run, or the default folder of runs: people train from inside their data."""
    return os.path.exists(path / "run.json") or (
        path.name == "runs" and any(path.glob("*/run.json"))
    )


def visible(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [
            (folder / e.name, e.is_dir()) for e in entries if not e.name.lower().startswith(_LITTER)
        ]
    return sorted(path for path, is_folder in found if not (is_folder and _is_our_output(path)))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def wrapped(folder: Path) -> Path | None:
    """The one folder more that an archive often unpacks into. A lone class has pictures in it."""
    inner = subfolders(folder)
    alone = len(inner) == 1 and not inner[0].is_symlink()
    return inner[0] if alone and not any(map(is_picture, visible(inner[0]))) else None


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Walk:
    """Lists pictures, enters no folder twice, and keeps count of what it leaves out."""

    def __init__(self, entered: Iterable[Path] = ()) -> None:
        self.entered = {folder.resolve() for folder in entered}
        self.left_out: dict[str, list[Path]] = {}

    def leave(self, why: str, paths: Iterable[Path]) -> None:
        for path in paths:
            self.left_out.setdefault(why, []).append(path)

    def enter(self, folders: Iterable[Path]) -> list[Path]:
        """Those that are new. Links come last, so that a real folder is never taken for a loop."""
        new = []
        for folder in sorted(folders, key=Path.is_symlink):
            real = folder.resolve()
            if real in self.entered or (
                folder.parent.resolve().is_relative_to(real) and folder.is_symlink()
            ):
                self.leave("links to folders that are read already", [folder])
            else:
                self.entered.add(real)
                new.append(folder)
        return sorted(new)

    def pictures(self, folder: Path) -> Iterator[Path]:
        entries = visible(folder)
        folders = {path for path in entries if path.is_dir()}
        new = set(self.enter(folders))
        for path in entries:
            if path in new:
                yield from self.pictures(path)
            elif path not in folders and is_picture(path):
                yield path
            elif path not in folders:
                self.leave("files that are not pictures", [path])

    def notes(self) -> list[str]:
        return [
            f"left out {why}: {paths[0]}" + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
            for why, paths in self.left_out.items()
        ]


def _part(source: Path, classes: dict[Path, str], walk: Walk, notes: list[str]) -> Part:
    """`classes` has the name for each folder of pictures."""
    paths, labels = [], []
    for folder in walk.enter(classes):
        if not (found := list(walk.pictures(folder))):
            others = (
                p for paths in walk.left_out.values() for p in paths if p.is_relative_to(folder)
            )
            if kinds := Counter(path.suffix or path.name for path in others if not path.is_dir()):
                raise UserError(
                    f"{folder} has no picture that can be read, only files such as"
                    f" {kinds.most_common(1)[0][0]}; convert them to PNG or JPEG, or move it away"
                )
            walk.leave("empty folders", [folder])
        paths += found
        labels += [classes[folder]] * len(found)
    if not paths:
        raise UserError(f"{source} must hold a folder of pictures for each class")
    notes += walk.notes()
    return Part(paths, np.array(labels), str(source), str(source))


def _split(split: Path, beside: list[Path], notes: list[str]) -> Part:
    split, walk = wrapped(split) or split, Walk(beside)
    walk.leave("files that are in no class's folder", (p for p in visible(split) if not p.is_dir()))
    return _part(split, {folder: folder.name for folder in subfolders(split)}, walk, notes)


def _is_split(path: Path) -> bool:
    return role(path.name) != "all" and path.is_dir()


def parts(root: Path, notes: list[str]) -> Parts:
    folders, outside = subfolders(root), Walk()
    named = list(filter(_is_split, folders))
    # A folder of pictures called "train" is a class, unless all the folders have such names.
    if splits := [folder for folder in named if subfolders(folder)]:
        outside.leave(
            "what is in no split with classes", (p for p in visible(root) if p not in splits)
        )
        notes += outside.notes()
        chosen = by_role((folder.name for folder in splits), root)
        return {
            split: functools.partial(_split, root / name, splits, notes)
            for split, name in chosen.items()
        }
    if not folders:
        return {}
    if named == folders:
        raise UserError(f"{named[0]} must hold a folder of pictures for each class")
    if not all((inner := visible(folder)) and all(map(_is_split, inner)) for folder in folders):
        return {"all": functools.partial(_split, root, [root], notes)}
    # Each class has splits of its own.
    outside.leave(
        "files that are in no class's folder", (p for p in visible(root) if not p.is_dir())
    )
    notes += outside.notes()
    classes: dict[str, dict[Path, str]] = {}
    for path in (path for folder in folders for path in visible(folder)):
        classes.setdefault(role(path.name), {})[path] = path.parent.name
    return {
        split: functools.partial(_part, root, its, Walk(folders), notes)
        for split, its in classes.items()
    }
