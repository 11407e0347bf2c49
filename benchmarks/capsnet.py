"""CapsNet on MNIST-sized batches, training and inferring, with our layers and with plain ones."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from capsroute import CapsNet, CapsuleLinear, PrimaryCaps
from capsroute.bench import baselines
from capsroute.bench.contenders import compile_apart, race
from capsroute.bench.timing import Call, Figures
from capsroute.bench.workloads import Router
from capsroute.ops.votes import form
from capsroute.training.loop import Recipe, Step, make_optimizer
from capsroute.training.precision import Precision

BASELINE = "compile/broadcast"


def _in_both_layouts(*names: str) -> tuple[str, ...]:
    return (*names, *(f"{name}/channels-last" for name in names))


CONTENDERS = ("ours", "ours+compile", "tutorial", *_in_both_layouts("eager/dense", BASELINE))
# The baseline with only one part of ours, compiled as it is.
ROUTING_ONLY, CONVOLUTIONS_ONLY = "ours-routing+compile", "ours-convolutions+compile"
INFERENCE_CONTENDERS = (
    "ours",
    "eager/batched",
    "compile/dense",
    *_in_both_layouts("eager/dense", BASELINE),
)
INFERENCE_BATCHES = (1, 256)


def step_contenders(device: torch.device) -> tuple[str, ...]:
    """Off the CPU the convolutions are conv2d's, so there is no gain to divide."""
    return (*CONTENDERS, ROUTING_ONLY, CONVOLUTIONS_ONLY) if device.type == "cpu" else CONTENDERS


def _conv2d(layer: Any) -> nn.Conv2d:
    plain = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride)
    plain.weight, plain.bias = layer.weight, layer.bias
    return plain


class _PlainPrimary(nn.Module):
    def __init__(self, layer: PrimaryCaps) -> None:
        super().__init__()
        self.conv, self.shape = _conv2d(layer.conv), (layer.types, layer.dim)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features).flatten(2).unflatten(1, self.shape)
        return baselines.squash(maps.mT.flatten(1, 2))


class _PlainCapsules(nn.Module):
    def __init__(self, layer: CapsuleLinear, route: Router) -> None:
        super().__init__()
        self.weight, self.route = layer.weight, route

    def forward(self, x: Tensor) -> Any:
        return self.route(form(x, self.weight))


def _model(name: str, device: torch.device, batch_size: int) -> tuple[Any, Tensor]:
    """One contender's model, not yet compiled, and images. All get the same weights and batch."""
    torch.manual_seed(0)
    plain = not name.startswith("ours")
    plain_convolutions = plain or name == ROUTING_ONLY
    model: Any = CapsNet(backend="reference" if plain_convolutions else "native").to(device)
    model.class_capsules.options["backend"] = "native"
    if plain_convolutions:
        model.features[0], model.primary = _conv2d(model.features[0]), _PlainPrimary(model.primary)
    if plain or name == CONVOLUTIONS_ONLY:
        route: Router = baselines.tutorial
        if name != "tutorial":
            formulation = (name if plain else BASELINE).split("/")[1]
            route = functools.partial(baselines.route, baselines.FORMULATIONS[formulation])
        model.class_capsules = _PlainCapsules(model.class_capsules, route)
    if name.endswith("/channels-last"):
        for convolution in (model.features[0], model.primary.conv):
            convolution.to(memory_format=torch.channels_last)
    torch.manual_seed(1)
    return model, torch.rand(batch_size, *model.image_shape, device=device)


def _as_named(name: str, model: CapsNet) -> Any:
    return compile_apart(model) if "compile" in name else model


def step(name: str, device: torch.device, batch_size: int = Recipe.batch_size) -> Call:
    """One contender's training step, giving the loss."""
    model, images = _model(name, device, batch_size)
    labels = torch.randint(10, (batch_size,), device=device)
    optimizer = make_optimizer(model, lr=1e-4)
    learn = Step(model, optimizer, Precision(device), _as_named(name, model))
    return functools.partial(learn, images, labels)


def inference(name: str, device: torch.device, batch_size: int) -> Call:
    """One contender's forward pass without gradients, the decoder's included."""
    model, images = _model(name, device, batch_size)
    forward = _as_named(name, model.eval())
    return torch.no_grad()(lambda: forward(images, None))


def _warm_and_race(calls: dict[str, Call], device: torch.device) -> dict[str, Figures]:
    for call in calls.values():
        call()
    return race(calls, device)


def measure(device: torch.device) -> dict[str, Figures]:
    return _warm_and_race({name: step(name, device) for name in step_contenders(device)}, device)


def measure_inference(device: torch.device, batch_size: int) -> dict[str, Figures]:
    calls = {name: inference(name, device, batch_size) for name in INFERENCE_CONTENDERS}
    return _warm_and_race(calls, device)
