"""`capsroute train`: starting a run, or taking one up again."""

import contextlib
import dataclasses
import itertools
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.console import Console

from ..data import sources
from ..errors import UserError
from ..training import ranks, runs
from ..training.loop import Metrics, Recipe, Trainer
from . import races
from .progress import bar


def _settle(arguments: Namespace) -> tuple[Recipe, Path | None, runs.Description | None]:
    """The recipe, the folder if one is settled, and the run in it that is to be resumed."""
    names = (field.name for field in dataclasses.fields(Recipe))
    given = {name: getattr(arguments, name) for name in names if name in arguments}
    if "data" in given:
        given["data"] = sources.absolute(given["data"])
    out = arguments.out or (runs.newest() if arguments.resume else None)
    if out is None or runs.is_vacant(out):
        # With its options, one command line can serve a job's first start and every restart.
        if arguments.resume and not given:
            where = out or runs.DEFAULT_HOME
            raise UserError(f"there is no run to resume in {where}; start it without --resume")
        return Recipe(**given), out, None
    if not arguments.resume or not (out / runs.DESCRIPTION).exists():
        raise runs.taken(out)
    stored = runs.read_description(out)
    for name, value in given.items():
        # Data may move; its checksum says whether it is the same.
        if name != "data" and value != (was := getattr(stored.recipe, name)):
            flag = name.replace("_", "-")
            raise UserError(
                f"{out} was started with --{flag} {was}, and cannot resume with {value}"
            )
    return dataclasses.replace(stored.recipe, **given), out, stored


def _check_size(description: runs.Description, device: torch.device) -> None:
    """Refuse images too small for the model, or so large that it could not be trained here."""
    images = f"the images of {description.recipe.data}"
    try:
        with torch.device("meta"):
            model = description.new_model()
    except ValueError as error:
        raise UserError(f"{images} are too small: {error}") from None
    # Weights, gradients and Adam's two moments.
    needed = 4 * sum(x.nbytes for x in model.parameters())
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    else:
        available = psutil.virtual_memory().total
    if needed > available:
        raise UserError(
            f"{images} are too large: a model for {description.config['image_shape']} needs over"
            f" {needed / 1e9:,.0f} GB, and {device} has {available / 1e9:,.0f} GB; scale them down"
        )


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


def _finish(
    trainer: Trainer,
    folder: Path,
    description: runs.Description,
    metrics: list[Metrics],
    console: Console,
) -> None:
    """Train through the epochs that `metrics` lacks, and add them to it."""
    team, count = trainer.ranks, len(trainer.train.labels)
    where = f"{team.size} × {team.device.type}" if team.size > 1 else team.device
    shape, classes = description.config["image_shape"], len(description.classes)
    what = f"{count:,} images of {shape} in {classes} classes"
    console.print(f"Training on {what}, on {where}, into {folder}", soft_wrap=True)
    steps = trainer.recipe.epochs * trainer.steps_per_epoch
    done = itertools.count(len(metrics) * trainer.steps_per_epoch + 1)
    first = len(metrics) + 1
    with bar(console) as progress, races.allowed(team.device):
        while len(metrics) < trainer.recipe.epochs:
            last = trainer.epoch(len(metrics) + 1, lambda: progress("Steps", next(done), steps))
            metrics.append(last)
            team.on_first(lambda: runs.record(folder, description, trainer.state(), metrics))
            if len(metrics) == first:
                races.show(console)
            console.print(_summary(last), soft_wrap=True)


def train(arguments: Namespace, console: Console) -> dict[str, Any]:
    with ranks.joined(arguments.device) as team, contextlib.ExitStack() as hold:
        recipe, out, stored = team.on_first(lambda: _settle(arguments))
        with bar(console) as progress:
            dataset = sources.load(recipe.data, progress)
        description = stored or runs.Description.of(recipe, dataset)
        if stored and stored.data_checksum != dataset.checksum():
            raise UserError(f"{recipe.data} is not the data that {out} was started with")
        _check_size(description, team.device)
        torch.manual_seed(recipe.seed)
        trainer = Trainer(description.new_model(), dataset, recipe, team)
        metrics: list[Metrics] = []
        if stored and out:
            folder = out
            state, metrics = team.on_first(lambda: runs.reopen(folder, hold))
            if state:
                trainer.restore(state)
            del state
            console.print(f"{folder} has finished {len(metrics)} of its {recipe.epochs} epochs")
        else:
            folder = team.on_first(lambda: runs.create(out, description, hold))
        resume = f"capsroute train --resume --out {shlex.quote(str(folder))}"
        try:
            if len(metrics) < recipe.epochs:
                _finish(trainer, folder, description, metrics, console)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"to go on from the last finished epoch: {resume}") from None
        except UserError as error:
            if not (folder / runs.CHECKPOINT).exists():
                raise
            raise UserError(f"{error}; {folder} keeps its last good checkpoint") from None
    return {"run": str(folder), "epochs": metrics}
