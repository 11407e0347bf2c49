"""The command line's grammar. A mistake in it raises UserError."""

import argparse
import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import __version__
from ..bench.workloads import SHAPES
from ..errors import UserError
from ..training.recipe import COUNT, FEWEST_STEPS, LIMITS, USUAL_EPOCHS, Limit, Recipe

_DATA = "mnist, fashion-mnist, sample, a .npz or .csv file, or a folder of pictures or IDX files"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _within(limit: Limit) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if limit.accepts(value := limit.kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {limit.wanted}, got {text!r}")

    return parse


def _size(text: str) -> list[int]:
    if not (sides := re.fullmatch(r"([1-9]\d{0,4})(?:[xX×]([1-9]\d{0,4}))?", text)):
        raise argparse.ArgumentTypeError(f"must be N or HxW, such as 32 or 48x64, got {text!r}")
    return [int(sides[1]), int(sides[2] or sides[1])]


def _shape(text: str) -> tuple[float, ...]:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(
            f"must be B,I,J,D or one of {', '.join(SHAPES)}, got {text!r}"
        )
    return tuple(_within(COUNT)(size) for size in text.split(","))


def _device(text: str) -> torch.device:
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    name = "cuda:0" if text == "cuda" else text
    if name not in usable:
        raise argparse.ArgumentTypeError(f"there is no {text!r} here, only {', '.join(usable)}")
    return torch.device(name)


def _train_options(train: argparse.ArgumentParser) -> None:
    """The recipe's options are absent unless given, so that --resume can tell."""
    train.add_argument("--out", type=Path, metavar="RUN", help="a new folder (default: runs/N)")
    train.add_argument("--resume", action="store_true", help="go on with RUN, or the newest runs/N")
    train.add_argument(
        "--tensorboard", action="store_true", help="also log for TensorBoard, in RUN"
    )
    # For each: what its value is called, what it means, and any default that is not the recipe's.
    options = {
        "data": ("DATA", _DATA, ""),
        "model": ("NAME", LIMITS["model"].wanted, ""),
        "image_size": (
            "N|HxW",
            "resize every picture",
            "their own size if it is small, or about 32",
        ),
        "init": ("RUN", "start from this run's weights, model and image size", "random weights"),
        "epochs": (
            "N",
            "passes over the training images",
            f"{USUAL_EPOCHS}, or enough for {FEWEST_STEPS} steps",
        ),
        "batch_size": ("N", "images in a step, over all processes", ""),
        "lr": ("X", "the peak learning rate", ""),
        "routing_iterations": ("R", "the number of squashes", ""),
        "dropout": ("P", "the share of features dropped", ""),
        "validation": ("N", "training images to hold out", ""),
        "seed": ("N", "for weights, order, shifts and dropout", ""),
    }
    parsers = {name: _within(LIMITS[name]) for name in LIMITS}
    parsers.update(image_size=_size, init=str)
    for name, (value, meaning, default) in options.items():
        meaning += f" (default: {default or getattr(Recipe, name)})"
        flag = f"--{name.replace('_', '-')}"
        train.add_argument(
            flag, type=parsers[name], metavar=value, default=argparse.SUPPRESS, help=meaning
        )
    switches = {
        "amp": "compute in bfloat16, or float16 on older GPUs",
        "compile": "use torch.compile",
    }
    for name, meaning in switches.items():
        train.add_argument(
            f"--{name}", action="store_true", default=argparse.SUPPRESS, help=meaning
        )


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="capsroute", description="Fused dynamic routing for capsule networks.")
    parser.add_argument("--version", action="version", version=f"capsroute {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=does, description=does)
        sub.add_argument("--json", action="store_true", help="print only JSON on standard output")
        if name not in ("info", "export"):
            default = "cpu, cuda or cuda:N (default: a GPU if there is one)"
            sub.add_argument("--device", type=_device, default="auto", help=default)
        return sub

    command("info", "show versions, kernels and GPUs, and why anything is missing")
    command("check", "compare every kernel path on this hardware with the float64 reference")
    command("bench", "time routing beside plain PyTorch").add_argument(
        "--shape",
        type=_shape,
        default="mnist",
        metavar="B,I,J,D",
        help=f"the votes' shape, or one of {', '.join(SHAPES)} (default: mnist)",
    )
    _train_options(command("train", "train a capsule network, or a CNN to compare it with"))
    evaluate = command("evaluate", "measure a run's accuracy on the test set")
    evaluate.add_argument("run", type=Path, metavar="RUN")
    evaluate.add_argument("--rotations", action="store_true", help="also turn the images, to ±60°")
    predict = command("predict", "classify pictures with a run's model")
    predict.add_argument("run", type=Path, metavar="RUN")
    predict.add_argument(
        "images", type=Path, nargs="+", metavar="PATH", help="a picture, or a folder of them"
    )
    export = command("export", "write a run's model as a file that runs without capsroute")
    export.add_argument("run", type=Path, metavar="RUN")
    export.add_argument("file", type=Path, metavar="FILE", help="ending in .onnx or .pt2")
    report = command("report", "draw runs as PNG figures")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument("--out", type=Path, help="where to (default: figures, in the first RUN)")
    for sub in (evaluate, report):
        sub.add_argument("--data", help=f"{_DATA} (default: the run's own)")
    return parser.parse_args(argv)
