"""What one training step does on a GPU, counted without one: python -m benchmarks.counts

The step runs on tensors without data. An operator that is written in Python is opened up, so each
one counted is torch's or a compiled one of ours. Views and allocations launch nothing, and are
left out. One operator may launch several kernels.
"""

import math
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from capsroute import CapsNet
from capsroute.bench.workloads import SHAPES
from capsroute.ops import methods
from capsroute.ops.backend import BACKENDS, COMPOSITES, OPERATORS, MetaBackend

NEW_METHODS = ("patches", "spectral", "kernel")


class Counts(NamedTuple):
    operators: int  # in forward, the loss and backward
    convolution_gflop: float  # of the primary convolution, both ways, with its transforms
    passes_over_votes: int


class _Gpu(MetaBackend):
    is_gpu = True

    def __init__(self) -> None:
        super().__init__("meta")
        self.operators = OPERATORS | COMPOSITES


def _transform_flops(maps: Tensor, spectra: Tensor, down: Tensor, across: Tensor, *_: Any) -> int:
    phases = maps.shape[0] * maps.shape[1] * spectra.shape[3]
    return 2 * phases * (down.numel() * across.shape[1] // 2 + across.numel())


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.flops = self.passes = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        # Ours that only write to their arguments have no fake kernel, and need none.
        result = operator(*arguments, **(keywords or {})) if operator._schema.returns else None
        name = operator.overloadpacket.__name__
        if operator.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh"):
            return result
        self.names.append(name)
        tensors = [x for x in tree_leaves((arguments, result)) if isinstance(x, Tensor)]
        self.passes += sum(x.numel() == math.prod(SHAPES["mnist"]) for x in tensors)
        if name == "transform_maps":
            self.flops += _transform_flops(*arguments)
        elif formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*arguments, out_val=result)
        return result


def count(*forced: str) -> Counts:
    """With the named methods, and elsewhere the established ones."""
    B = SHAPES["mnist"][0]
    with torch.device("meta"):
        model, images = CapsNet(), torch.empty(B, 1, 28, 28)
        labels, features = torch.empty(B, dtype=torch.long), torch.empty(B, 20, 20, 256)
    with mock.patch.dict(BACKENDS, meta=_Gpu()), methods.forced(*forced):
        with _Counter() as convolution:
            model.primary.conv(features.permute(0, 3, 1, 2).requires_grad_()).sum().backward()
        model.zero_grad()
        with _Counter() as step:
            model.loss(model(images, labels), images, labels).backward()
    return Counts(len(step.names), convolution.flops / 1e9, step.passes)


if __name__ == "__main__":
    print("Established methods:", count())
    print("New methods:", count(*NEW_METHODS))
