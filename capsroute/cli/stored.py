"""The commands that use a stored run: `evaluate`, `predict` and `report`."""

from argparse import Namespace
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from ..data.formats import Progress
from ..data.sources import Split, load_test
from ..errors import UserError
from ..training import Run, evaluation, load_run
from .progress import bar


def _test_split(run: Run, name: str | None, progress: Progress) -> Split:
    """The test images of `name`, or of the run's own data, labelled with the run's indices."""
    name = name or run.description.recipe.data
    (images, labels), classes = load_test(name, progress)
    shape = run.description.config["image_shape"]
    # Test pictures may all be grey though some training pictures were not.
    if list(images.shape[1:]) not in (shape, [1, *shape[1:]]):
        raise UserError(
            f"{name} has images of {list(images.shape[1:])}, but {run.folder} takes {shape}"
        )
    # Classes are matched by name, as a folder may lack some; bare numbers can also be indices.
    indices = {str(index): index for index in range(len(run.classes))}
    if not isinstance(classes[0], int):
        indices = {}
    indices |= {str(label): index for index, label in enumerate(run.classes)}
    for label in classes:
        if str(label) not in indices:
            raise UserError(f"{name} has the class {label!r}, which {run.folder} does not know")
    table = torch.tensor([indices[str(label)] for label in classes])
    return Split(images.expand(-1, *shape), table[labels])


def _counts(
    run: Run, split: Split, angles: tuple[int, ...], progress: Progress
) -> dict[int, torch.Tensor]:
    """The confusion matrix at each angle."""
    counts: dict[int, torch.Tensor] = {}
    batch_size = run.description.recipe.batch_size
    for degrees in angles:
        progress(f"Testing {run.folder}", len(counts), len(angles))
        counts[degrees] = evaluation.confusion(run.model, split, batch_size, degrees)
    return counts


def _accuracies(counts: dict[int, torch.Tensor]) -> dict[int, float]:
    return {degrees: evaluation.accuracy(matrix) for degrees, matrix in counts.items()}


def _table(title: str, accuracies: dict[str, float | None]) -> Table:
    table = Table(title, Column("Accuracy", justify="right"), box=None)
    for name, accuracy in accuracies.items():
        table.add_row(name, "no images" if accuracy is None else f"{accuracy:.2%}")
    return table


def evaluate(arguments: Namespace, console: Console) -> dict[str, Any]:
    run = load_run(arguments.run)
    run.model.to(arguments.device)
    with bar(console) as progress:
        split = _test_split(run, arguments.data, progress)
        turned = _counts(run, split, evaluation.ANGLES if arguments.rotations else (0,), progress)
    counts = turned[0]
    rows = zip(run.classes, counts.diag().tolist(), counts.sum(1).tolist(), strict=True)
    findings: dict[str, Any] = {
        "accuracy": evaluation.accuracy(counts),
        "images": len(split.labels),
        "epoch": run.epoch,
        "per_class": {str(label): right / total if total else None for label, right, total in rows},
    }
    console.print(_table("Class", findings["per_class"]), "")
    if arguments.rotations:
        findings["by_angle"] = angles = _accuracies(turned)
        console.print(_table("Angle", {f"{angle}°": value for angle, value in angles.items()}), "")
    console.print(
        "Accuracy {accuracy:.2%} on {images:,} images, after epoch {epoch}".format(**findings)
    )
    return findings


def predict(arguments: Namespace, console: Console) -> list[dict[str, Any]]:
    from ..data import pictures  # Pillow and matplotlib would slow every other command's start.

    run = load_run(arguments.run)
    shape, framing = tuple(run.description.config["image_shape"]), run.description.framing
    images: list[torch.Tensor] = []
    with bar(console) as progress:
        for path in arguments.images:
            progress("Pictures", len(images), len(arguments.images))
            images.append(pictures.prepare(path, shape, framing))
    model, batch_size = run.model.to(arguments.device), run.description.recipe.batch_size
    found = evaluation.lengths(model, torch.stack(images), batch_size).cpu()
    table = Table(Column("Image", overflow="fold"), "Label", "Length", "Runner-up", box=None)
    findings = []
    for path, lengths in zip(arguments.images, found, strict=True):
        (top, next_), (first, second) = (x.tolist() for x in lengths.topk(2))
        label = run.classes[first]
        table.add_row(str(path), str(label), f"{top:.2f}", f"{run.classes[second]} ({next_:.2f})")
        findings.append({"image": str(path), "label": label, "lengths": lengths.tolist()})
    console.print(table)
    return findings


def report(arguments: Namespace, console: Console) -> dict[str, Any]:
    from ..training import figures

    runs = [load_run(folder) for folder in arguments.runs]
    out = arguments.out or runs[0].folder / "figures"
    out.mkdir(parents=True, exist_ok=True)
    with bar(console) as progress:
        splits = [_test_split(run, arguments.data, progress) for run in runs]
        counts = []
        for run, split in zip(runs, splits, strict=True):
            run.model.to(arguments.device)
            counts.append(_counts(run, split, evaluation.ANGLES, progress))
        paths = figures.draw(runs, splits, counts, out)
    for path in paths:
        console.print(str(path), soft_wrap=True)
    by_angle = {str(run.folder): _accuracies(c) for run, c in zip(runs, counts, strict=True)}
    return {"figures": list(map(str, paths)), "by_angle": by_angle}
