"""`capsroute train`: the epochs, storing them, and what it says meanwhile."""

import contextlib
import functools
import itertools
import math
import shlex
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from rich.console import Console

from ..data.sources import Dataset
from ..errors import UserError
from ..training import board, memory, ranks, runs
from ..training.description import Description
from ..training.loop import Metrics, Trainer
from . import preparation, races
from .output import tell
from .progress import bar

# A run of more epochs than this stores only as many as keep storing to a tenth of its time.
_ALWAYS_STORED = 20
_NAMED = 12


def _summary(metrics: Metrics) -> str:
    accuracies = (
        f"{name.replace('_', ' ')} {value:.2%}"
        for name, value in metrics.items()
        if name.endswith("accuracy")
    )
    return (
        f"Epoch {metrics['epoch']}: loss {metrics['train_loss']:.4f}, {', '.join(accuracies)},"
        f" {metrics['seconds']:.1f} s"
    )


def _introduction(trainer: Trainer, dataset: Dataset, folder: Path) -> str:
    team, (channels, height, width) = trainer.ranks, trainer.model.image_shape
    where = f"{team.size} × {team.device.type}" if team.size > 1 else team.device
    count, epochs = len(trainer.train.labels), trainer.recipe.epochs
    return (
        f"Training on {count:,} {'grey' if channels == 1 else 'colour'} images"
        f" {'resized to' if dataset.resized else 'of'} {height}×{width}"
        f" in {len(dataset.classes):,} classes, for {epochs:,} epoch{'s' * (epochs > 1)}"
        f" on {where}, into {folder}"
    )


def _finish(
    trainer: Trainer,
    folder: Path,
    description: Description,
    metrics: list[Metrics],
    log: board.Board | None,
    console: Console,
) -> None:
    """Train through the epochs that `metrics` lacks, and add them to it."""
    team, epochs = trainer.ranks, trainer.recipe.epochs
    steps, done = (
        epochs * trainer.steps_per_epoch,
        itertools.count(len(metrics) * trainer.steps_per_epoch + 1),
    )
    first, due = len(metrics) + 1, -math.inf

    def store() -> None:
        nonlocal due
        if log:
            log.log(metrics[-1])
        if (start := time.monotonic()) < due and epochs > max(len(metrics), _ALWAYS_STORED):
            return
        runs.record(folder, description, trainer.state(), metrics)
        due = start + 10 * (time.monotonic() - start)
        if log:
            log.draw(len(metrics))
        console.print(_summary(metrics[-1]), soft_wrap=True)

    with bar(console) as progress, races.allowed(team.device):
        while len(metrics) < epochs:
            metrics.append(
                trainer.epoch(len(metrics) + 1, lambda: progress("Steps", next(done), steps))
            )
            if len(metrics) == first:
                races.show(console)
            team.on_first(store)


def _warn_of_one_class(trainer: Trainer, dataset: Dataset) -> None:
    if trainer.predicted.count_nonzero() == 1 < len(dataset.test.labels.unique()):
        label = dataset.classes[int(trainer.predicted.argmax())]
        tell(
            f"the model predicts one class, {label!r}, for every test image, so it has not learnt;"
            " try more --epochs or a lower --lr"
        )


def train(arguments: Namespace, console: Console) -> dict[str, Any]:
    if arguments.tensorboard:
        board.writer_class()
    with ranks.joined(arguments.device) as team, contextlib.ExitStack() as hold:
        plan = team.on_first(lambda: preparation.plan(arguments, hold))
        with bar(console) as progress:
            dataset, description = preparation.load(plan, team.device, progress)
        recipe, notes = description.recipe, list(dataset.notes)
        share = math.ceil(min(recipe.batch_size, len(dataset.train.labels)) / team.size)
        memory.check_size(description, share, team.device)
        model, fresh = preparation.first_model(plan, description)
        trainer = Trainer(model, dataset, recipe, team)
        if fresh:
            notes.append(
                f"--init has no tensors that fit {', '.join(fresh)}, so these start afresh"
            )
        if recipe.validation and dataset.validation:
            notes.append("left out the data's own validation set, since --validation makes one")

        metrics: list[Metrics] = []
        if (stored := plan.stored) and plan.out:
            folder, metrics, done = plan.out, stored.metrics, stored.epoch
            if stored.has_checkpoint:
                with runs.reading(folder / runs.CHECKPOINT):
                    trainer.restore(stored.tensors)
            team.on_first(functools.partial(runs.settle, folder, stored, recipe.data))
            console.print(f"{folder} has finished {done} of its {recipe.epochs} epochs")
        else:
            folder, done = team.on_first(lambda: runs.create(plan.out, description, hold)), 0
        if done == recipe.epochs:
            return {"run": str(folder), "epochs": metrics}
        plan = plan._replace(stored=None, origin=None)
        del stored

        console.print(_introduction(trainer, dataset, folder), soft_wrap=True)
        names = ", ".join(map(str, dataset.classes[:_NAMED])) + ", …" * (
            len(dataset.classes) > _NAMED
        )
        console.print(f"Classes: {names}", soft_wrap=True)
        log = None
        if team.rank == 0:
            for note in notes:
                tell(note)
            if arguments.tensorboard or (done and (folder / runs.BOARD).exists()):
                log = board.Board(folder / runs.BOARD, trainer, done)
                hold.callback(log.writer.close)
        try:
            _finish(trainer, folder, description, metrics, log, console)
        except KeyboardInterrupt:
            resume = f"capsroute train --resume --out {shlex.quote(str(folder))}"
            raise KeyboardInterrupt(f"to go on from the last stored epoch: {resume}") from None
        except UserError as error:
            if not (folder / runs.CHECKPOINT).exists():
                raise
            raise UserError(f"{error}; {folder} keeps its last good checkpoint") from None
        if team.rank == 0:
            _warn_of_one_class(trainer, dataset)
    return {"run": str(folder), "epochs": metrics}
