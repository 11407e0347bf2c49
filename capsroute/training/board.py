"""A run's log for TensorBoard."""

from pathlib import Path
from typing import Any

import torch

from ..errors import extra
from .loop import Metrics, Trainer

_IMAGES_SHOWN = 10


def writer_class() -> Any:
    return extra("torch.utils.tensorboard", "tensorboard", "--tensorboard").SummaryWriter


class Board:
    """Everything is logged against the step, so a resumed run hides what it repeats."""

    def __init__(self, folder: Path, trainer: Trainer, epochs_done: int) -> None:
        self.trainer = trainer
        self.writer = writer_class()(folder, purge_step=epochs_done * trainer.steps_per_epoch + 1)

    def log(self, metrics: Metrics) -> None:
        last = int(metrics["epoch"]) * self.trainer.steps_per_epoch
        losses = self.trainer.losses.tolist()
        for step, loss in enumerate(losses, last - len(losses) + 1):
            self.writer.add_scalar("loss", loss, step)
        for name in self.trainer.measured:
            self.writer.add_scalar(f"accuracy/{name}", metrics[f"{name}_accuracy"], last)

    @torch.no_grad()
    def draw(self, epoch: int) -> None:
        """Test images from all over the set, above what a model with a decoder makes of them."""
        images = self.trainer.measured["test"].images
        images = images[:: max(1, len(images) // _IMAGES_SHOWN)][:_IMAGES_SHOWN] / 255
        if (redrawn := getattr(self.trainer.model(images), "reconstruction", None)) is not None:
            rows = torch.cat([images, redrawn], 2).permute(1, 2, 0, 3).flatten(2)
            self.writer.add_image("reconstructions", rows, epoch * self.trainer.steps_per_epoch)
        self.writer.flush()
