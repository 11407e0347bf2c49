"""A ConvCapsNet training step at MNIST's size, with our layers and with plain ones."""

import functools
from typing import Any

import torch
from torch import Tensor

from capsroute import ConvCapsNet
from capsroute.bench import baselines
from capsroute.bench.contenders import race
from capsroute.bench.timing import Call, Figures
from capsroute.ops.votes import form

from . import capsnet, maps, plain_layers

CONTENDERS = ("ours", "eager/batched", "compile/broadcast", "compile/innermost")


def _plain_model(formulation: str) -> Any:
    model: Any = ConvCapsNet(backend="reference")
    by_rows = baselines.FORMULATIONS.get(formulation, baselines.Broadcast)
    route = functools.partial(baselines.route, by_rows)
    convolve = functools.partial(maps.conv_by_rows, route)
    if formulation == "innermost":
        convolve = maps.conv_innermost
    primary, classes = model.primary, model.class_capsules

    def primary_capsules(features: Tensor) -> Tensor:
        s = primary.conv(features).unflatten(1, (primary.types, primary.dim))
        return baselines.squash(s.movedim(2, -1)).movedim(-1, 2)

    model.features.to(memory_format=torch.channels_last)
    primary.conv.to(memory_format=torch.channels_last)
    primary.forward = primary_capsules
    for level in model.hierarchy:
        level.forward = functools.partial(convolve, weight=level.weight, stride=2, padding=1)
    classes.forward = lambda x: route(form(x, classes.matrices(x)))
    model.loss = plain_layers.loss
    return model


def step(name: str, device: torch.device) -> Call:
    torch.manual_seed(0)
    model = ConvCapsNet() if name == "ours" else _plain_model(name.partition("/")[2])
    return capsnet.step_of(model.to(device), name, device)


def measure(device: torch.device) -> dict[str, Figures]:
    return race({name: step(name, device) for name in CONTENDERS}, device, lambda name: name)
