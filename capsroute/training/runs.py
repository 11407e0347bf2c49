"""The folder of a run.

run.json is written first, and says how the run is made. After each epoch the checkpoint is
replaced, and only then the weights and the metrics, which follow from it: so a run that is killed
between any two writes is repaired by writing those two again. A finished run drops its checkpoint.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .. import files
from ..data import framing
from ..data.formats import Label
from ..data.sources import Dataset
from ..errors import UserError
from ..models import MODELS, Classifier
from .loop import Metrics, Recipe

FORMAT = 1
DESCRIPTION, METRICS = "run.json", "metrics.jsonl"
WEIGHTS, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
DEFAULT_HOME = Path("runs")


@dataclass(frozen=True)
class Description:
    """How a run is made. `config` holds the arguments of the recipe's model."""

    recipe: Recipe
    config: dict[str, Any]
    classes: list[Label]
    framing: framing.Framing | None
    data_checksum: int

    @classmethod
    def of(cls, recipe: Recipe, dataset: Dataset) -> "Description":
        images = dataset.train.images
        config = MODELS[recipe.model].arguments(
            list(images.shape[1:]), len(dataset.classes), recipe.dropout, recipe.routing_iterations
        )
        return cls(recipe, config, dataset.classes, framing.measure(images), dataset.checksum())

    @classmethod
    def from_json(cls, fields: dict[str, Any], source: Path) -> "Description":
        if fields["format"] != FORMAT:
            raise UserError(
                f"{source} has format {fields['format']!r}, but this capsroute reads only {FORMAT};"
                " upgrade it"
            )
        frame = fields["framing"] and framing.Framing(**fields["framing"])
        recipe = Recipe(**fields["recipe"])
        return cls(recipe, fields["config"], fields["classes"], frame, fields["data_checksum"])

    def to_json(self, **more: Any) -> str:
        return json.dumps({"format": FORMAT, **asdict(self), **more}, indent=1)

    def new_model(self) -> Classifier:
        return MODELS[self.recipe.model](**self.config)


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


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UserError(f"{path} is damaged, or is not a capsroute run's ({cause})") from None


def _write_tensors(path: Path, tensors: dict[str, Tensor], header: str) -> None:
    # One key, since safetensors writes several in a random order.
    files.write_whole(path, save(tensors, metadata={"capsroute": header}))


def _read_tensors(path: Path) -> tuple[dict[str, Tensor], Description, dict[str, Any]]:
    with _reading(path), safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["capsroute"])
        description, names = Description.from_json(fields, path), file.keys()
        return {name: file.get_tensor(name) for name in names}, description, fields


def read_metrics(folder: Path) -> list[Metrics]:
    if not (path := folder / METRICS).exists():
        return []
    with _reading(path):
        return [json.loads(line) for line in path.read_text().splitlines() if line]


def read_description(folder: Path) -> Description:
    with _reading(path := folder / DESCRIPTION):
        return Description.from_json(json.loads(path.read_text()), path)


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The model of a run's last finished epoch, with its class names and metrics."""
    folder = Path(folder)
    if not (path := folder / WEIGHTS).is_file():
        begun = (folder / DESCRIPTION).exists()
        raise UserError(
            f"{folder} {'has finished no epoch' if begun else 'is not a run folder'}: no {WEIGHTS}"
        )
    tensors, description, fields = _read_tensors(path)
    with _reading(path):
        # Not on the meta device, where drawing weights costs a second of importing dynamo.
        with torch.random.fork_rng([]):
            model = description.new_model()
        model.load_state_dict(tensors)
        return Run(folder, model.eval(), fields["epoch"], description, read_metrics(folder))


def newest() -> Path | None:
    """The default folder with the highest number that holds a run."""
    found = (path.parent for path in DEFAULT_HOME.glob(f"*/{DESCRIPTION}"))
    return max((f for f in found if f.name.isdecimal()), key=lambda f: int(f.name), default=None)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is absent, or holds only what a run leaves if killed as it begins."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name in (files.LOCK, DESCRIPTION + files.PARTIAL) for path in folder.iterdir())


def create(out: Path | None, description: Description, hold: contextlib.ExitStack) -> Path:
    """Claim `out`, or a new one of runs/1, runs/2, and so on. No run is overwritten."""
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
            files.write_whole(folder / DESCRIPTION, description.to_json().encode())
            return folder
    raise taken(folder)


def taken(folder: Path) -> UserError:
    advice = ", or add --resume" if (folder / DESCRIPTION).exists() else ""
    return UserError(f"{folder} is already in use; choose another --out{advice}")


def record(
    folder: Path, description: Description, state: dict[str, Tensor], metrics: list[Metrics]
) -> None:
    """Store a trainer's state after the last epoch in `metrics`."""
    _write_tensors(folder / CHECKPOINT, state, description.to_json(metrics=metrics))
    _publish(folder, description, state, metrics)


def _publish(
    folder: Path, description: Description, state: dict[str, Tensor], metrics: list[Metrics]
) -> None:
    weights = {
        key.removeprefix("model/"): x for key, x in state.items() if key.startswith("model/")
    }
    _write_tensors(folder / WEIGHTS, weights, description.to_json(epoch=len(metrics)))
    files.write_whole(folder / METRICS, "".join(f"{json.dumps(m)}\n" for m in metrics).encode())
    if len(metrics) == description.recipe.epochs:
        (folder / CHECKPOINT).unlink()


def reopen(folder: Path, hold: contextlib.ExitStack) -> tuple[dict[str, Tensor], list[Metrics]]:
    """Claim a run again. Give its trainer's state, if it has one, and its finished epochs."""
    hold.enter_context(files.locked(folder, wait=False))
    if (folder / CHECKPOINT).exists():
        state, description, fields = _read_tensors(folder / CHECKPOINT)
        _publish(folder, description, state, fields["metrics"])
        return state, fields["metrics"]
    metrics = read_metrics(folder)
    if (folder / WEIGHTS).exists() and len(metrics) < read_description(folder).recipe.epochs:
        raise UserError(f"{folder} has lost its {CHECKPOINT}, so it cannot be resumed")
    return {}, metrics
