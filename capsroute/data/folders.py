"""Folders of pictures: a folder for each class, in a folder for each split or in none."""

import functools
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


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.lower().startswith(_LITTER))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Walk:
    """Lists pictures, enters no folder twice, and keeps count of what it leaves out."""

    def __init__(self) -> None:
        self.entered: set[Path] = set()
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


def _part(split: Path, beside: list[Path], notes: list[str]) -> Part:
    walk, entries = Walk(), visible(split)
    walk.entered = {path.resolve() for path in beside}
    walk.leave("files that are in no class's folder", (p for p in entries if not p.is_dir()))
    paths, labels = [], []
    for folder in walk.enter(path for path in entries if path.is_dir()):
        if not (found := list(walk.pictures(folder))):
            others = [
                p for paths in walk.left_out.values() for p in paths if p.is_relative_to(folder)
            ]
            kinds = Counter(path.suffix or path.name for path in others if not path.is_dir())
            if kinds:
                raise UserError(
                    f"{folder} has no picture that can be read, only files such as"
                    f" {kinds.most_common(1)[0][0]}; convert them to PNG or JPEG, or move it away"
                )
            walk.leave("empty folders", [folder])
        paths += found
        labels += [folder.name] * len(found)
    if not paths:
        raise UserError(f"{split} must hold a folder of pictures for each class")
    notes += walk.notes()
    return Part(paths, np.array(labels), str(split), str(split))


def parts(root: Path, notes: list[str]) -> Parts:
    entries = visible(root)
    folders = [path for path in entries if path.is_dir()]
    named = [folder for folder in folders if role(folder.name) != "all"]
    # A folder of pictures called "train" is a class, unless all the folders have such names.
    splits = [folder for folder in named if any(path.is_dir() for path in visible(folder))]
    if not splits:
        if named and named == folders:
            raise UserError(f"{named[0]} must hold a folder of pictures for each class")
        return {"all": functools.partial(_part, root, [root], notes)} if folders else {}
    walk = Walk()
    walk.leave("what is in no split with classes", (path for path in entries if path not in splits))
    notes += walk.notes()
    chosen = by_role((folder.name for folder in splits), root)
    return {
        split: functools.partial(_part, root / name, splits, notes)
        for split, name in chosen.items()
    }
