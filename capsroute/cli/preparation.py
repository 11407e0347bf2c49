"""What `capsroute train` is to do: start a run, start one from another, or resume one."""

import contextlib
import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data import sources
from ..data.parts import Progress
from ..errors import UserError
from ..models import MODELS, Classifier
from ..training import memory, runs
from ..training.description import Description
from ..training.recipe import Recipe, enough_epochs


class Plan(NamedTuple):
    options: dict[str, Any]  # those of the recipe that are settled
    out: Path | None
    stored: runs.Stored | None = None  # where a run is resumed
    origin: runs.Run | None = None  # that of --init


def _given(arguments: Namespace) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(Recipe))
    given = {name: getattr(arguments, name) for name in names if name in arguments}
    if "data" in given:
        given["data"] = sources.absolute(given["data"])
    if "init" in given:
        given["init"] = str(Path(given["init"]).expanduser().absolute())
    return given


def _new(options: dict[str, Any], out: Path | None) -> Plan:
    if not options.get("init"):
        return Plan(options, out)
    origin = runs.load_run(options["init"])
    theirs = origin.description
    fixed = {"model": theirs.recipe.model, "image_size": theirs.config["image_shape"][1:]}
    for name, value in fixed.items():
        if options.get(name, value) != value:
            flag = name.replace("_", "-")
            raise UserError(f"--init {origin.folder} has the {flag} {value}; leave out --{flag}")
    inherited = {"routing_iterations": theirs.recipe.routing_iterations}
    return Plan(inherited | options | fixed, out, origin=origin)


def plan(arguments: Namespace, hold: contextlib.ExitStack) -> Plan:
    given = _given(arguments)
    out = arguments.out or (runs.newest() if arguments.resume else None)
    described = out is not None and (out / runs.DESCRIPTION).exists()
    if out is None or runs.is_vacant(out):
        if arguments.resume and out and described:
            # It ended in its first epoch, so any option may still change.
            return _new(dataclasses.asdict(runs.read_description(out).recipe) | given, out)
        # With its options, one command line can serve a job's first start and every restart.
        if arguments.resume and not given:
            where = out or runs.DEFAULT_HOME
            raise UserError(f"there is no run to resume in {where}; start it without --resume")
        return _new(given, out)
    if arguments.resume and not described and runs.has_begun(out):
        raise UserError(f"{out} has lost its {runs.DESCRIPTION}, so it cannot be resumed")
    if not arguments.resume or not described:
        raise runs.taken(out)
    stored = runs.reopen(out, hold)
    options = dataclasses.asdict(stored.description.recipe)
    if "data" not in given:
        sources.check_in_place(options["data"], out)
    started_with = options | {"image_size": stored.description.config["image_shape"][1:]}
    for name, value in given.items():
        # Data may move; its checksum says whether it is the same.
        if name != "data" and value != (was := started_with[name]):
            flag = name.replace("_", "-")
            raise UserError(
                f"{out} was started with --{flag} {was}, and cannot resume with {value}"
            )
    return Plan(options | {"data": given.get("data", options["data"])}, out, stored)


def load(
    plan: Plan, device: torch.device, progress: Progress
) -> tuple[sources.Dataset, Description]:
    recipe = Recipe(**plan.options)
    if plan.stored:
        description = plan.stored.description.with_data(recipe.data)
        dataset = sources.load(recipe.data, progress, description.wanted())
        if dataset.checksum() != description.data_checksum:
            raise UserError(f"{recipe.data} is not the data that {plan.out} was started with")
        return dataset, description

    size = (recipe.image_size[0], recipe.image_size[1]) if recipe.image_size else None
    smallest = MODELS[recipe.model].SMALLEST_SIDE
    if size and min(size) < smallest:
        raise UserError(f"--image-size must have sides of at least {smallest} for a {recipe.model}")
    if size:
        # The least that any data could need, so that a hopeless size is refused before it is made.
        least = MODELS[recipe.model].arguments(
            [1, *size], 2, recipe.dropout, recipe.routing_iterations
        )
        memory.check_size(Description(recipe, least, [0, 1], None, 0), 1, device)
    channels = plan.origin.model.image_shape[0] if plan.origin else None
    dataset = sources.load(recipe.data, progress, sources.Wanted(size, channels, None, smallest))
    if channels == 1:
        dataset = dataset._replace(
            notes=[*dataset.notes, "the model of --init is grey, so any colour is dropped"]
        )
    if "epochs" not in plan.options:
        count = max(len(dataset.train.labels) - recipe.validation, 1)
        recipe = dataclasses.replace(recipe, epochs=enough_epochs(count, recipe.batch_size))
    description = Description.of(recipe, dataset)
    if plan.origin and _has_the_same_classes(plan.origin, description):
        # So that the new run begins as the very model that the old one ended as.
        theirs = plan.origin.description.config
        config = {k: x for k, x in description.config.items() if k not in ("mean", "std")}
        description = dataclasses.replace(
            description, config=config | {k: theirs[k] for k in ("mean", "std") if k in theirs}
        )
    return dataset, description


def _has_the_same_classes(origin: runs.Run, description: Description) -> bool:
    return list(map(str, origin.classes)) == list(map(str, description.classes))


def first_model(plan: Plan, description: Description) -> tuple[Classifier, list[str]]:
    """The model before its first step, and the tensors that --init could not give it."""
    torch.manual_seed(description.recipe.seed)
    model = description.new_model()
    if not plan.origin:
        return model, []
    theirs, fresh = plan.origin.model.state_dict(), []
    for name, parameter in model.named_parameters():
        if theirs[name].shape == parameter.shape:
            parameter.detach().copy_(theirs[name])
        else:
            fresh.append(name)
    return model, fresh
