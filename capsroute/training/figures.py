"""The figures of `capsroute report`."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from .. import files
from ..data.sources import Split
from ..errors import printable
from ..models.classifier import Couplings, Mosaic
from . import evaluation
from .runs import Run

MOST_CLASSES, MOST_CONFUSED, LONGEST_NAME = 10, 20, 24
# A class may be called "$5", which is no formula.
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=110, layout="constrained")


def _names(runs: list[Run]) -> list[str]:
    short = [run.folder.absolute().name for run in runs]
    telling = len(set(short)) == len(runs) and not any(map(str.isdecimal, short))
    return [printable(name) for name in (short if telling else [run.folder for run in runs])]


def _short(label: object) -> str:
    name = printable(label)
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"


def _mosaic(axes: Axes, images: Tensor, across: list[str], down: list[str]) -> None:
    """Show images [rows, columns, C, H, W], from 0 to 1, with a name for each column and row."""
    framed = torch.nn.functional.pad(images.cpu(), [1] * 4, value=1)
    H, W = framed.shape[-2:]
    pixels = framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    axes.imshow(pixels.squeeze(2).numpy(), cmap="gray", vmin=0, vmax=1)
    axes.set_xticks([(i + 0.5) * W for i in range(len(across))], across)
    axes.set_yticks([(i + 0.5) * H for i in range(len(down))], down)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def learning_curves(runs: list[Run]) -> Figure:
    figure = _figure(9, 3.6)
    loss, accuracy = figure.subplots(1, 2)
    for index, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
        for axes, key, style, label in (
            (loss, "train_loss", "o-", name),
            (accuracy, "test_accuracy", "o-", name),
            (accuracy, "validation_accuracy", "o--", f"{name}, held out"),
        ):
            if points := [(line["epoch"], line[key]) for line in run.metrics if key in line]:
                axes.plot(*zip(*points, strict=True), style, color=f"C{index}", label=label)
    for axes, title in ((loss, "Training loss"), (accuracy, "Test accuracy")):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    loss.set_ylim(bottom=0)
    accuracy.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    if accuracy.lines:
        accuracy.legend()
    return figure


def rotation_curves(runs: list[Run], angles: list[dict[int, float]]) -> Figure:
    figure = _figure(6.4, 3.8)
    axes = figure.subplots()
    for name, found in zip(_names(runs), angles, strict=True):
        axes.plot(list(found), list(found.values()), "o-", label=name)
    axes.set(
        title="Accuracy on turned test images", xlabel="Counter-clockwise turn", ylim=(0, 1.02)
    )
    axes.set_xticks(evaluation.ANGLES, [f"{angle}°" for angle in evaluation.ANGLES])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def confusion_matrix(predicted: Tensor, labels: Tensor, classes: list[str]) -> Figure:
    """Of all the classes, or where there are many, of those that take part in the most mistakes."""
    wrong = predicted != labels
    title = f"{int(wrong.sum()):,} mistakes in {len(labels):,} test images"
    involved = torch.cat([labels[wrong], predicted[wrong]]).bincount(minlength=len(classes))
    shown = involved.argsort(descending=True, stable=True)[:MOST_CONFUSED].sort().values
    if (count := len(shown)) < len(classes):
        title += f"\nThe {count} most confused of {len(classes):,} classes"
    inside = torch.isin(labels, shown) & torch.isin(predicted, shown)
    rows, columns = (torch.searchsorted(shown, x[inside]) for x in (labels, predicted))
    counts = (rows * count + columns).bincount(minlength=count * count).view(count, count)

    figure = _figure(6.4, 6)
    axes = figure.subplots()
    # Coloured by mistakes alone, which the diagonal would outshine.
    mistakes = counts.clone().fill_diagonal_(0)
    most = max(1, int(mistakes.max()))
    axes.imshow(mistakes.numpy(), cmap="Reds", vmin=0, vmax=most)
    for row, column in counts.nonzero().tolist():
        colour = "white" if mistakes[row, column] > 0.6 * most else "black"
        axes.text(
            column,
            row,
            str(int(counts[row, column])),
            ha="center",
            va="center",
            color=colour,
            size=8,
        )
    names = [classes[index] for index in shown]
    axes.set_xticks(range(count), names, rotation=_slant(names))
    axes.set_yticks(range(count), names)
    axes.set(title=title, xlabel="Predicted", ylabel="True")
    return figure


def _slant(classes: list[str]) -> int:
    return 90 if max(map(len, classes)) > 3 else 0


def mosaic(content: Mosaic) -> Figure:
    figure = _figure(9, min(1.1 * len(content.rows), 4.4))
    axes = figure.subplots()
    _mosaic(axes, content.images, content.columns, content.rows)
    if max(map(len, content.columns)) * len(content.columns) > 90:
        axes.tick_params("x", rotation=90)
    axes.set(title=content.title, xlabel=content.across, ylabel=content.down)
    return figure


def heat_maps(content: Couplings, classes: list[str]) -> Figure:
    image, couplings = content.image, content.couplings.cpu()
    count = len(couplings)
    figure = _figure(2.2 + 2.4 * count, 3.2)
    shown, *panels = figure.subplots(1, count + 1, width_ratios=[1] + [2] * count)
    _mosaic(shown, image[None, None], [], [])
    # Most couplings stay near the even share, so the scale is set by the bulk, not the extremes.
    even = 1 / len(classes)
    reach = float(np.quantile((couplings[-1] - even).abs().numpy(), 0.99))
    scale = CenteredNorm(even, min(even, max(1e-3, reach)))
    for r, (axes, c) in enumerate(zip(panels, couplings, strict=True), 1):
        heat = axes.imshow(c.T.numpy(), "RdBu_r", scale, aspect="auto", interpolation="nearest")
        axes.set(title=f"Iteration {r}", xlabel="Input capsule, sorted", yticks=[])
    if len(classes) <= MOST_CONFUSED:
        panels[0].set_yticks(range(len(classes)), classes)
    figure.colorbar(heat, ax=panels, label="Coupling", extend="both")
    return figure


def _of_run(run: Run, split: Split, predicted: Tensor) -> Iterator[tuple[str, Figure]]:
    classes = [_short(label) for label in run.classes]
    yield "confusion", confusion_matrix(predicted, split.labels, classes)
    # The first test image of each class: none is picked for its looks.
    labels = split.labels.unique()[:MOST_CLASSES]
    firsts = (split.labels == labels[:, None]).byte().argmax(1)
    device = next(run.model.parameters()).device
    examples, first = split.images[firsts].to(device) / 255, split.images[0].to(device) / 255
    for name, content in run.model.figures(examples, [classes[i] for i in labels], first).items():
        yield name, mosaic(content) if isinstance(content, Mosaic) else heat_maps(content, classes)


@torch.no_grad()
def draw(
    runs: list[Run], splits: list[Split], predicted: list[dict[int, Tensor]], out: Path
) -> list[Path]:
    """Write the runs' curves together, and each run's own figures. `predicted` is by angle."""
    angles = [
        {angle: evaluation.accuracy(p, split.labels) for angle, p in found.items()}
        for found, split in zip(predicted, splits, strict=True)
    ]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figures = {"learning": learning_curves(runs), "rotations": rotation_curves(runs, angles)}
        for number, (run, split, found) in enumerate(zip(runs, splits, predicted, strict=True), 1):
            suffix = f"-{number}" if len(runs) > 1 else ""
            figures |= {name + suffix: figure for name, figure in _of_run(run, split, found[0])}
        for name, figure in figures.items():
            figure.savefig(png := io.BytesIO(), format="png")
            files.write_whole(out / f"{name}.png", png.getvalue())
    return [out / f"{name}.png" for name in figures]
