"""CapsNet on MNIST-sized batches, training and inferring, with our layers and with plain ones.

A step is the trainer's own: gathering a batch of the sample digits, forward, backward and Adam.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from capsroute import CapsNet
from capsroute.bench import baselines
from capsroute.bench.contenders import compile_apart, race
from capsroute.bench.timing import Call, Figures
from capsroute.bench.workloads import Router
from capsroute.data import sources
from capsroute.ops import methods
from capsroute.ops.precision import precision_of
from capsroute.training import graph
from capsroute.training.loop import Trainer, objective_of
from capsroute.training.ranks import Ranks
from capsroute.training.recipe import Recipe

from . import plain_layers
from .counts import NEW_METHODS

BASELINE = "compile/broadcast"
# Plain PyTorch with the algebra of our primary convolution.
SPECTRAL = f"{BASELINE}/spectral"
# The baseline with only one part of ours, compiled as it is.
ROUTING_ONLY, CONVOLUTIONS_ONLY = "ours-routing+compile", "ours-convolutions+compile"
# Ours in a graph, with none of the methods that must win a race.
ESTABLISHED = "ours-established/graph"
# And with all of them, whether or not they would.
ALL_NEW = "ours-new/graph"


def _in_both_layouts(*names: str) -> tuple[str, ...]:
    return (*names, *(f"{name}/channels-last" for name in names))


STEP_CONTENDERS = {
    "cpu": (
        *("ours", "ours+compile", ROUTING_ONLY, CONVOLUTIONS_ONLY, "tutorial"),
        *(*_in_both_layouts("eager/dense", BASELINE), "eager/dense/spectral", SPECTRAL),
    ),
    "cuda": (
        *("ours", "ours/graph", ESTABLISHED, ALL_NEW, f"{BASELINE}/channels-last"),
        *(
            f"{name}/graph"
            for name in (*_in_both_layouts(BASELINE), "compile/dense/channels-last", SPECTRAL)
        ),
    ),
}
INFERENCE_CONTENDERS = (
    *("ours", "eager/batched", "compile/dense", SPECTRAL),
    *_in_both_layouts("eager/dense", BASELINE),
)
INFERENCE_BATCHES = (1, 256)


def _model(name: str, device: torch.device) -> Any:
    """One contender's model, not yet compiled. All get the same weights."""
    torch.manual_seed(0)
    plain, words = not name.startswith("ours"), name.split("/")
    plain_convolutions = plain or name == ROUTING_ONLY
    model: Any = CapsNet(backend="reference" if plain_convolutions else "native").to(device)
    model.class_capsules.options["backend"] = "native"
    if plain_convolutions:
        model.features[0] = plain_layers.conv2d(model.features[0])
        model.primary = plain_layers.Primary(model.primary, "spectral" in words)
    if plain or name == CONVOLUTIONS_ONLY:
        route: Router = baselines.tutorial
        if name != "tutorial":
            formulation = (name if plain else BASELINE).split("/")[1]
            route = functools.partial(baselines.route, baselines.FORMULATIONS[formulation])
        model.class_capsules = plain_layers.Capsules(model.class_capsules, route)
        model.loss = plain_layers.loss
    if "channels-last" in words or "spectral" in words:
        model.features[0].to(memory_format=torch.channels_last)
    if "channels-last" in words:
        model.primary.conv.to(memory_format=torch.channels_last)
    return model


def _as_named(name: str, function: Any) -> Any:
    return compile_apart(function) if "compile" in name else function


def _settings(name: str) -> contextlib.AbstractContextManager[None]:
    if name in (ESTABLISHED, ALL_NEW):
        return methods.forced(*(NEW_METHODS if name == ALL_NEW else ()))
    # Its convolution is made of matrix products, so those get TF32: all of them, in its favour.
    if "spectral" in name:
        return precision_of(torch.backends.cuda.matmul, "tf32")
    return contextlib.nullcontext()


def step(
    name: str, device: torch.device, batch_size: int = Recipe.batch_size, amp: bool = False
) -> Call:
    """One contender's training step, always on the same batch, giving the sum of its losses."""
    return step_of(_model(name, device), name, device, batch_size, amp)


def step_of(
    model: Any,
    name: str,
    device: torch.device,
    batch_size: int = Recipe.batch_size,
    amp: bool = False,
) -> Call:
    recipe = Recipe(batch_size=batch_size, amp=amp)
    trainer = Trainer(model, sources.load("sample"), recipe, Ranks(device))
    trainer.learn.objective = _as_named(name, objective_of(model))
    if not name.endswith("/graph"):
        trainer.full_step = None
    batch = trainer.plan(1)[0]

    def call() -> Tensor:
        with _settings(name):
            return trainer.step(0, *batch)

    for _ in range(graph.CapturedStep.REHEARSALS + 1 if trainer.full_step else 1):
        call()
    if trainer.full_step and not trainer.full_step.is_recorded():
        raise RuntimeError(f"{name} could not be captured")
    return call


def inference(name: str, device: torch.device, batch_size: int) -> Call:
    """One contender's forward pass without gradients, the decoder's included."""
    model = _model(name, device).eval()
    torch.manual_seed(1)
    forward, images = (
        _as_named(name, model),
        torch.rand(batch_size, *model.image_shape, device=device),
    )
    call = torch.no_grad()(lambda: forward(images, None))
    call()
    return call


def measure(device: torch.device, amp: bool = False) -> dict[str, Figures]:
    calls = {name: step(name, device, amp=amp) for name in STEP_CONTENDERS[device.type]}
    return race(calls, device, group=lambda name: name)


def measure_inference(device: torch.device, batch_size: int) -> dict[str, Figures]:
    return race(
        {name: inference(name, device, batch_size) for name in INFERENCE_CONTENDERS}, device
    )
