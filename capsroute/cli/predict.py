"""`capsroute predict`: classifying pictures, and folders of them."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from ..data import folders
from ..data.parts import Progress
from ..errors import UserError
from ..training import Run, evaluation, load_run
from .output import tell
from .progress import bar


def _files(paths: list[Path]) -> list[Path]:
    """A folder with no picture stays in the list, to get its own line."""
    files = []
    for path in paths:
        walk = folders.Walk([path])
        files += (list(walk.pictures(path)) if path.is_dir() else []) or [path]
        for note in walk.notes():
            tell(note)
    return files


def _findings(run: Run, files: list[Path], progress: Progress) -> Iterator[dict[str, Any]]:
    # Pillow would slow every other command's start.
    from ..data import pictures
    from ..data.prediction import prepare

    def read(path: Path) -> torch.Tensor | UserError:
        try:
            if path.is_dir():
                raise UserError(f"{path} holds no pictures")
            return prepare(path, run.model.image_shape, run.description.framing)
        except UserError as error:
            return error

    batch_size = run.description.recipe.batch_size
    prepared = zip(files, pictures.each(read, files), strict=True)
    for first in range(0, len(files), batch_size):
        progress("Pictures", first, len(files))
        batch = list(itertools.islice(prepared, batch_size))
        images = [image for _, image in batch if isinstance(image, torch.Tensor)]
        found = iter(
            next(evaluation.lengths(run.model, torch.stack(images), batch_size)).cpu()
            if images
            else ()
        )
        for path, image in batch:
            if isinstance(image, UserError):
                tell(image)
                yield {"image": str(path), "error": str(image)}
            else:
                lengths = next(found)
                yield {
                    "image": str(path),
                    "label": run.classes[int(lengths.argmax())],
                    "lengths": lengths,
                }


def predict(arguments: Namespace, console: Console) -> list[dict[str, Any]]:
    run = load_run(arguments.run)
    run.model.to(arguments.device)
    table = Table(Column("Image", overflow="fold"), "Label", "Length", "Runner-up", box=None)
    findings = []
    with bar(console) as progress:
        for item in _findings(run, _files(arguments.images), progress):
            findings.append(item)
            if "error" in item:
                continue
            lengths = item.pop("lengths")
            if arguments.json:
                item["lengths"] = lengths.tolist()
            else:
                (top, next_), (_, second) = (x.tolist() for x in lengths.topk(2))
                table.add_row(
                    item["image"],
                    str(item["label"]),
                    f"{top:.2f}",
                    f"{run.classes[second]} ({next_:.2f})",
                )
    if table.rows:
        console.print(table)
    return findings
