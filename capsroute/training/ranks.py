"""The processes that torchrun starts for one run. Without torchrun there is one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, rows: Tensor) -> Tensor:
        """This rank's rows. Each belongs to exactly one rank, so a share may be empty."""
        return rows.tensor_split(self.size)[self.rank]

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            x = x.clone()
            dist.all_reduce(x)
        return x

    def on_first[T](self, action: Callable[[], T]) -> T:
        """Act on rank 0 alone. Every rank gets the result; on an error the others just end."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (UserError, OSError) as error:
                outcome[0] = UserError(str(error))
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise SystemExit(2) if self.rank else outcome[0]
        return outcome[0]


def _is_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1


def own_device(device: torch.device) -> torch.device:
    """The device that this process is to use for `device`: under torchrun, a GPU of its own."""
    if _is_alone() or device.type != "cuda":
        return device
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if here > gpus:
        raise UserError(f"{here} processes need a GPU each, but this machine shows {gpus}")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Join the other ranks, over NCCL or Gloo. `device` is this process's own, and is current."""
    if _is_alone():
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
