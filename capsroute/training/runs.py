"""The folder of a run.

run.json is written first, and says how the run is made. To store an epoch, the checkpoint is
replaced, and only then the weights and the metrics, which follow from it: so a run that is killed
between any two writes is repaired by writing those two again. A finished run drops its checkpoint.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from .. import files
from ..data.parts import Label
from ..errors import UserError
from ..models import Classifier
from . import tensor_files
from .description import Description
from .loop import Metrics
from .tensor_files import reading

DESCRIPTION, METRICS = "run.json", "metrics.jsonl"
WEIGHTS, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
BOARD = "tensorboard"
DEFAULT_HOME = Path("runs")


@dataclass(frozen=True)
class Run:
    """A stored run. `model` is on the CPU, in evaluation mode, as it was after `epoch`."""

    folder: Path
    model: Classifier
    epoch: int
    description: Description
    metrics: list[Metrics]

    @property
    def classes(self) -> list[Label]:
        return self.description.classes


def read_metrics(folder: Path) -> list[Metrics]:
    """The lines up to the first that is cut or damaged. No model depends on them."""
    metrics: list[Metrics] = []
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        for line in filter(None, (folder / METRICS).read_bytes().splitlines()):
            fields = json.loads(line)
            metrics.append(
                {name: float(x) for name, x in fields.items()} | {"epoch": int(fields["epoch"])}
            )
    return metrics


def read_description(folder: Path) -> Description:
    with reading(path := folder / DESCRIPTION):
        return Description.from_fields(json.loads(path.read_bytes()), path)


def _write_description(folder: Path, description: Description) -> None:
    files.write_whole(folder / DESCRIPTION, json.dumps(description.fields(), indent=1).encode())


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The model of a run's last stored epoch, with its class names and metrics."""
    folder = Path(folder)
    if not (path := folder / WEIGHTS).is_file():
        state = "has lost its weights" if has_begun(folder) else "has finished no epoch"
        if not (folder / DESCRIPTION).exists():
            state = "is not a run folder"
        if folder.is_file():
            raise UserError(f"{folder} is a file; name the folder of its run")
        raise UserError(f"{folder} {state}: no {WEIGHTS}")
    tensors, fields = tensor_files.read(path)
    with reading(path):
        description = Description.from_fields(fields, path)
        model = description.model_of(tensors).eval()
        return Run(folder, model, int(fields["epoch"]), description, read_metrics(folder))


def newest() -> Path | None:
    """The default folder with the highest number that holds a run."""
    found = (path.parent for path in DEFAULT_HOME.glob(f"*/{DESCRIPTION}"))
    return max((f for f in found if f.name.isdecimal()), key=lambda f: int(f.name), default=None)


def has_begun(folder: Path) -> bool:
    """Whether a run in `folder` ever stored an epoch."""
    return any((folder / name).exists() for name in (CHECKPOINT, WEIGHTS, METRICS))


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is absent, or holds only what a run leaves if it ends in its first epoch."""
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()}
    leftovers = {files.LOCK, DESCRIPTION + files.PARTIAL}
    if DESCRIPTION in names:
        with contextlib.suppress(UserError):
            read_description(folder)
            leftovers |= {DESCRIPTION, CHECKPOINT + files.PARTIAL, BOARD}
    return names <= leftovers


def create(out: Path | None, description: Description, hold: contextlib.ExitStack) -> Path:
    """Claim `out`, or a new one of runs/1, runs/2, and so on. No stored epoch is overwritten."""
    first = int(last.name) + 1 if (last := newest()) else 1
    for folder in [out] if out else (DEFAULT_HOME / str(n) for n in itertools.count(first)):
        if not is_vacant(folder):
            continue
        try:
            hold.enter_context(files.locked(folder, wait=False))
        except files.Busy:
            if out:
                raise
            continue
        # Another run may have come and gone since the first look.
        if is_vacant(folder):
            _write_description(folder, description)
            return folder
    raise taken(folder)


def taken(folder: Path) -> UserError:
    advice = ", or add --resume" if (folder / DESCRIPTION).exists() else ""
    return UserError(f"{folder} is already in use; choose another --out{advice}")


def record(
    folder: Path, description: Description, state: dict[str, Tensor], metrics: list[Metrics]
) -> None:
    """Store a trainer's state after the last epoch in `metrics`."""
    tensor_files.write(folder / CHECKPOINT, state, description.fields(metrics=metrics))
    _publish(folder, description, _weights_in(state), metrics)


def _weights_in(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix("model/"): x for key, x in state.items() if key.startswith("model/")}


def _publish(
    folder: Path, description: Description, weights: dict[str, Tensor], metrics: list[Metrics]
) -> None:
    tensor_files.write(folder / WEIGHTS, weights, description.fields(epoch=len(metrics)))
    files.write_whole(folder / METRICS, "".join(f"{json.dumps(m)}\n" for m in metrics).encode())
    if len(metrics) == description.recipe.epochs:
        (folder / CHECKPOINT).unlink()


class Stored(NamedTuple):
    """What a run has stored: a trainer's state, or once it is finished, the weights alone."""

    description: Description
    tensors: dict[str, Tensor]
    epoch: int
    metrics: list[Metrics]
    has_checkpoint: bool


def _differences(edited: Description, stored: Description) -> list[str]:
    ours, theirs = (dataclasses.asdict(d.recipe) | d.fields() for d in (edited, stored))
    return [
        name for name in theirs if ours[name] != theirs[name] and name not in ("data", "recipe")
    ]


def reopen(folder: Path, hold: contextlib.ExitStack) -> Stored:
    """Claim a run that has begun, and check what it has stored. Nothing in it is changed."""
    hold.enter_context(files.locked(folder, wait=False))
    described, has_checkpoint = read_description(folder), (folder / CHECKPOINT).exists()
    lost = UserError(f"{folder} has lost its {CHECKPOINT}, so it cannot be resumed")
    if not (path := folder / (CHECKPOINT if has_checkpoint else WEIGHTS)).exists():
        raise lost
    tensors, fields = tensor_files.read(path)
    with reading(path):
        description = Description.from_fields(fields, path)
        weights = _weights_in(tensors) if has_checkpoint else tensors
        description.outline().load_state_dict(weights, assign=True)
        metrics = fields["metrics"] if has_checkpoint else read_metrics(folder)
        epoch = len(metrics) if has_checkpoint else fields["epoch"]
    if changed := _differences(described, description):
        raise UserError(
            f"{folder / DESCRIPTION} has been edited: its {changed[0]} is not that of {path.name};"
            f" undo that, or start a new run with --init {folder}"
        )
    if not has_checkpoint and epoch < description.recipe.epochs:
        raise lost
    return Stored(described, tensors, epoch, metrics, has_checkpoint)


def settle(folder: Path, stored: Stored, data: str) -> Description:
    """Repair a reopened run's files, and have them say where its data now is."""
    description = stored.description.with_data(data)
    moved = description != stored.description
    if stored.has_checkpoint:
        _publish(folder, description, _weights_in(stored.tensors), stored.metrics)
    elif moved:
        tensor_files.write(folder / WEIGHTS, stored.tensors, description.fields(epoch=stored.epoch))
    if moved:
        _write_description(folder, description)
    return description
