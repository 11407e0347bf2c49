"""Training: the optimizer, schedule, and the loop over an epoch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.augmentation import draw_shifts, shift
from ..data.sources import Dataset, hold_out
from ..errors import UserError
from ..models import Classifier
from . import evaluation, graph
from .precision import Precision
from .ranks import Ranks
from .recipe import Recipe

WARMUP_STEPS = 30

Metrics = dict[str, float]
Objective = Callable[[Tensor, Tensor], Tensor]


def make_optimizer(model: nn.Module, lr: float | Tensor = Recipe.lr) -> torch.optim.Optimizer:
    """With its rate in a tensor on a GPU, it can be captured in a graph."""
    capturable = isinstance(lr, Tensor) and lr.is_cuda
    adam = torch.optim.Adam(
        model.parameters(), lr, betas=(0.9, 0.95), fused=True, capturable=capturable
    )
    # Torch would warn that steps outside a graph are slower, which fused ones are not.
    adam._warned_capturable_if_run_uncaptured = True
    return adam


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up, then a linear decay that reaches zero after the last step.

    A short run turns back below the peak, since a CapsNet does not survive a steeper warm-up.
    """
    decay = max(steps - WARMUP_STEPS, WARMUP_STEPS)
    return min((step + 1) / (WARMUP_STEPS + 1), (steps - step) / decay)


def objective_of(model: Classifier, forward: Callable[..., Any] | None = None) -> Objective:
    """The model's own loss. `forward` is the model, maybe wrapped or compiled."""
    call = model if forward is None else forward
    return lambda images, labels: model.loss(call(images, labels), images, labels)


@dataclass
class Step:
    """One step of descent on a batch of images and labels."""

    objective: Objective
    optimizer: torch.optim.Optimizer
    precision: Precision

    def __call__(self, images: Tensor, labels: Tensor, weight: float = 1.0) -> Tensor:
        """Descend on the loss times `weight`, and return that."""
        with self.precision.autocast():
            loss = self.objective(images, labels)
        if weight != 1:
            loss = weight * loss
        self.precision.descend(loss, self.optimizer)
        self.optimizer.zero_grad()
        return loss.detach()


def _seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Trainer:
    """Trains `model` on its rank's device.

    An epoch's order, shifts, dropout and rates follow from the recipe and the epoch's number, so
    the weights, Adam's moments and any loss scale are all the state that there is.
    """

    def __init__(self, model: Classifier, dataset: Dataset, recipe: Recipe, ranks: Ranks) -> None:
        self.recipe, self.ranks, self.classes = recipe, ranks, len(dataset.classes)
        self.model = model.to(ranks.device)
        self.train, held = hold_out(dataset.train.to(ranks.device), recipe.validation)
        self.measured = {"test": dataset.test.to(ranks.device)}
        if recipe.validation:
            self.measured["validation"] = held
        elif dataset.validation:
            self.measured["validation"] = dataset.validation.to(ranks.device)
        # Of the last epoch: each step's loss, and the test images that each class was given.
        self.losses = self.predicted = torch.empty(0)
        self.steps_per_epoch = math.ceil(len(self.train.labels) / recipe.batch_size)
        # The collectives of several ranks have never been run inside a graph.
        recorder = graph.recorder_for(ranks.device) if ranks.size == 1 else None
        rate = torch.tensor(recipe.lr, device=ranks.device) if recorder else recipe.lr
        self.optimizer = make_optimizer(model, rate)
        forward: Any = model
        if ranks.size > 1:
            forward = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if recipe.compile:
            forward = torch.compile(forward, dynamic=False)
        self.precision = Precision.mixed(ranks) if recipe.amp else Precision(ranks.device)
        self.learn = Step(objective_of(model, forward), self.optimizer, self.precision)
        self.full_step = recorder and graph.CapturedStep(
            lambda rows, moves: self.learn(*self.batch(rows, moves)),
            self.optimizer.zero_grad,
            recorder,
        )

    def plan(self, epoch: int) -> list[tuple[Tensor, Tensor]]:
        """Each step's images and their shifts: the same on any device and any number of ranks."""
        generator = torch.Generator().manual_seed(_seed(self.recipe.seed, epoch))
        count = len(self.train.labels)
        drawn = torch.randperm(count, generator=generator), draw_shifts(count, generator)
        batches = (x.to(self.ranks.device).split(self.recipe.batch_size) for x in drawn)
        return list(zip(*batches, strict=True))

    def batch(self, rows: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
        return shift(self.train.images[rows] / 255, moves, self.recipe.fill), self.train.labels[
            rows
        ]

    def step(self, number: int, rows: Tensor, moves: Tensor) -> Tensor:
        """Take this rank's share of a step, and give the sum of its images' losses."""
        factor = lr_factor(number, self.recipe.epochs * self.steps_per_epoch)
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(self.recipe.lr * factor)
            else:
                group["lr"] = self.recipe.lr * factor
        if self.full_step and len(rows) == self.recipe.batch_size:
            return len(rows) * self.full_step(rows, moves)
        mine = self.ranks.share(rows), self.ranks.share(moves)
        # Gradients are averaged over ranks, so each is weighted by its share. A rank with no
        # image must still take part: it borrows one, at weight 0.
        even = len(rows) / self.ranks.size
        batch = self.batch(*mine) if len(mine[0]) else self.batch(rows[:1], moves[:1])
        weight = len(mine[0]) / even
        return even * self.learn(*batch, weight)

    def epoch(self, epoch: int, on_step: Callable[[], None] = lambda: None) -> Metrics:
        """Train through an epoch, counted from 1, and measure the model after it."""
        start = time.perf_counter()
        torch.manual_seed(_seed(self.recipe.seed, epoch, 1 + self.ranks.rank))
        self.model.train()
        total, losses = torch.zeros((), device=self.ranks.device), []
        for number, step in enumerate(self.plan(epoch), (epoch - 1) * self.steps_per_epoch):
            losses.append(self.step(number, *step))
            total += losses[-1]
            on_step()
            # On a GPU, looking would make every step wait for the host.
            if total.is_cpu and not self.ranks.sum(total).isfinite():
                break
        total = self.ranks.sum(total)
        # Finite weights may still be so large that the next step would overflow.
        (lengths,) = evaluation.lengths(self.model, self.train.images[:1], 1)
        if not all(x.isfinite().all() for x in (total, lengths, *self.model.parameters())):
            raise UserError(
                f"training diverged in epoch {epoch}: the loss or a weight is not finite;"
                f" try an --lr below {self.recipe.lr:g}"
            )
        metrics = {"epoch": epoch, "train_loss": float(total) / len(self.train.labels)}
        self.losses = self.ranks.sum(torch.stack(losses)).cpu() / self.recipe.batch_size
        self.losses[-1] *= self.recipe.batch_size / len(step[0])
        for name, split in self.measured.items():
            right, predicted = evaluation.shared_counts(
                self.model, split, self.classes, self.recipe.batch_size, self.ranks
            )
            metrics[f"{name}_accuracy"] = right / len(split.labels)
            self.predicted = predicted if name == "test" else self.predicted
        return {**metrics, "seconds": time.perf_counter() - start}

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": x for name, x in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            tensors |= {f"{key}/{name}": x for key, x in self.optimizer.state[parameter].items()}
        return tensors | self.precision.state()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.precision.restore(tensors)
        self.model.load_state_dict({n: tensors[f"model/{n}"] for n in self.model.state_dict()})
        for name, parameter in self.model.named_parameters():
            self.optimizer.state[parameter] = {
                key: tensors[f"{key}/{name}"].to(parameter.device, copy=True)
                for key in ("step", "exp_avg", "exp_avg_sq")
            }
