"""Where a GPU's training step spends its time: by kernel, by method, and over a whole epoch."""

import collections
from typing import Any

import torch
from torch import Tensor

from capsroute import CapsNet, squash
from capsroute.bench import baselines, timing
from capsroute.bench.contenders import compile_apart
from capsroute.bench.timing import Call, Figures
from capsroute.data import sources
from capsroute.ops import methods, race
from capsroute.training.loop import Trainer
from capsroute.training.ranks import Ranks
from capsroute.training.recipe import Recipe

from . import capsnet

PROFILED = (capsnet.ALL_NEW, capsnet.ESTABLISHED, f"{capsnet.BASELINE}/channels-last/graph")
_STEPS_PROFILED, _NAME_LENGTH = 10, 110


def by_kernel(call: Call) -> dict[str, Figures]:
    """Each kernel's launches and seconds in one call, the longest first."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        for _ in range(_STEPS_PROFILED):
            call()
        torch.cuda.synchronize()
    taken = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            taken[event.name.removeprefix("void ")[:_NAME_LENGTH]].append(
                event.time_range.elapsed_us()
            )
    return {
        name: {
            "launches": len(times) / _STEPS_PROFILED,
            "median": sum(times) / _STEPS_PROFILED / 1e6,
        }
        for name, times in sorted(taken.items(), key=lambda item: -sum(item[1]))
    }


def parts(
    device: torch.device, dtype: torch.dtype, B: int = Recipe.batch_size
) -> dict[str, dict[str, Call]]:
    """For each part of CapsNet, each method's forward pass with backward, as in a step."""
    torch.manual_seed(0)
    model: Any = CapsNet().to(device)

    def leaf(*shape: int, order: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, device=device, dtype=dtype).permute(order).requires_grad_()

    def call(method: str, layer: Any, x: Tensor) -> Call:
        def forward() -> list[Tensor]:
            with (
                methods.forced(method),
                torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False),
            ):
                return [layer(x)]

        parameters = layer.parameters() if isinstance(layer, torch.nn.Module) else ()
        return race.both_passes(forward, [x, *parameters], torch.Generator(device))

    last, same = (0, 3, 1, 2), (0, 1, 2)
    images, features = leaf(B, 28, 28, 1, order=last).detach(), leaf(B, 20, 20, 256, order=last)
    capsules = leaf(B, 1152, 8, order=same)
    table = {
        "first convolution": (model.features[0], images, ("conv2d", "channels-first", "patches")),
        "primary convolution": (
            model.primary.conv,
            features,
            ("conv2d", "channels-first", "spectral"),
        ),
        "layer": (model.class_capsules, capsules, ("products", "kernel")),
    }
    calls = {
        part: {name: call(name, layer, x) for name in names}
        for part, (layer, x, names) in table.items()
    }
    squashes = {"compile": compile_apart(baselines.squash), "kernel": squash}
    return calls | {"squash": {name: call(name, f, capsules) for name, f in squashes.items()}}


def measure_methods(device: torch.device, dtype: torch.dtype) -> dict[str, Figures]:
    """Each method alone in a CUDA graph, and how far its results are from the first method's."""
    figures = {}
    for part, calls in parts(device, dtype).items():
        replays = {f"{part}: {name}": timing.captured(call) for name, call in calls.items()}
        figures |= timing.take_turns(replays, device, rounds=11)
        expected = next(iter(replays.values()))()
        for name, replay in replays.items():
            figures[name]["difference"] = race.difference(replay(), expected)
    return figures


def measure_epochs(device: torch.device, amp: bool) -> dict[str, float]:
    """The default recipe's second epoch, on the sample digits repeated to MNIST's numbers."""
    sample = sources.load("sample")

    def repeated(split: sources.Split, count: int) -> sources.Split:
        return sources.Split(*(x[torch.arange(count) % len(x)] for x in split))

    dataset = sample._replace(
        train=repeated(sample.train, 60_000), test=repeated(sample.test, 10_000)
    )
    torch.manual_seed(0)
    trainer = Trainer(CapsNet(), dataset, Recipe(epochs=2, amp=amp), Ranks(device))
    trainer.epoch(1)
    return trainer.epoch(2)
