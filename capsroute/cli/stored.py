"""The commands that measure, draw and export a stored run."""

from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from ..data import sources
from ..data.parts import Progress
from ..data.sources import Split
from ..training import Run, evaluation, load_run
from ..training.export import export as write_export
from .output import tell
from .progress import bar


def _test_split(run: Run, name: str | None, progress: Progress) -> Split:
    """The test images of `name`, or of the run's own data, as the run's model takes them."""
    description = run.description
    data = sources.absolute(name) if name else description.recipe.data
    own = data == description.recipe.data
    if not name:
        sources.check_in_place(data, run.folder)
    split, notes = sources.load_test(
        data, description.wanted(), description.data_checksum, own, progress
    )
    for note in notes:
        tell(note)
    return split


def _predictions(
    run: Run, split: Split, angles: tuple[int, ...], progress: Progress
) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    recipe = run.description.recipe
    for degrees in angles:
        progress(f"Testing {run.folder}", len(found), len(angles))
        found[degrees] = evaluation.predictions(
            run.model, split.images, recipe.batch_size, degrees, recipe.fill
        )
    return found


def _accuracies(predicted: dict[int, Tensor], split: Split) -> dict[int, float]:
    return {
        degrees: evaluation.accuracy(found, split.labels) for degrees, found in predicted.items()
    }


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
        turned = _predictions(
            run, split, evaluation.ANGLES if arguments.rotations else (0,), progress
        )
    angles, labels = _accuracies(turned, split), split.labels
    counts = (
        x.bincount(minlength=len(run.classes)).tolist()
        for x in (labels[turned[0] == labels], labels)
    )
    rows = zip(run.classes, *counts, strict=True)
    findings: dict[str, Any] = {
        "accuracy": angles[0],
        "images": len(split.labels),
        "epoch": run.epoch,
        "per_class": {str(label): right / total if total else None for label, right, total in rows},
    }
    console.print(_table("Class", findings["per_class"]), "")
    if arguments.rotations:
        findings["by_angle"] = angles
        console.print(_table("Angle", {f"{angle}°": value for angle, value in angles.items()}), "")
    console.print(
        "Accuracy {accuracy:.2%} on {images:,} images, after epoch {epoch}".format(**findings)
    )
    return findings


def report(arguments: Namespace, console: Console) -> dict[str, Any]:
    from ..training import figures  # Matplotlib would slow every other command's start.

    runs = [load_run(folder) for folder in arguments.runs]
    for run in runs:
        if len(run.metrics) < run.epoch:
            tell(f"{run.folder} has metrics for only {len(run.metrics)} of its {run.epoch} epochs")
    out = arguments.out or runs[0].folder / "figures"
    out.mkdir(parents=True, exist_ok=True)
    with bar(console) as progress:
        splits = [_test_split(run, arguments.data, progress) for run in runs]
        predicted = []
        for run, split in zip(runs, splits, strict=True):
            run.model.to(arguments.device)
            predicted.append(_predictions(run, split, evaluation.ANGLES, progress))
        paths = figures.draw(runs, splits, predicted, out)
    for path in paths:
        console.print(str(path), soft_wrap=True)
    measured = zip(runs, predicted, splits, strict=True)
    by_angle = {str(run.folder): _accuracies(found, split) for run, found, split in measured}
    return {"figures": list(map(str, paths)), "by_angle": by_angle}


def export(arguments: Namespace, console: Console) -> dict[str, Any]:
    run = load_run(arguments.run)
    write_export(run, arguments.file)
    shape = run.description.config["image_shape"]
    images, lengths = f"[B, {', '.join(map(str, shape))}]", f"[B, {len(run.classes)}]"
    console.print(
        f"{arguments.file} takes images {images} from 0 to 1 to lengths {lengths}", soft_wrap=True
    )
    return {"file": str(arguments.file), "image_shape": shape, "classes": run.classes}
