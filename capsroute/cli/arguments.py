"""The command line's grammar. A mistake in it raises UserError."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import __version__
from ..bench.workloads import SHAPES
from ..errors import UserError
from ..models import MODELS
from ..training.loop import Recipe

_DATA = "mnist, fashion-mnist, sample, a .npz, or a folder of IDX files or of train/ and test/"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _number(kind: type, wanted: str, accept: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if accept(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return parse


_count = _number(int, "a whole number of at least 1", lambda x: 1 <= x < 2**63)
_whole = _number(int, "a whole number from 0 to 2^63 - 1", lambda x: 0 <= x < 2**63)
_rate = _number(float, "a positive number", lambda x: 0 < x < math.inf)
_probability = _number(float, "at least 0 and below 1", lambda x: 0 <= x < 1)


def _shape(text: str) -> tuple[float, ...]:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(
            f"must be B,I,J,D or one of {', '.join(SHAPES)}, got {text!r}"
        )
    return tuple(_count(size) for size in text.split(","))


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
    options: dict[str, tuple[dict[str, Any], str]] = {
        "data": ({}, _DATA),
        "model": (dict(choices=MODELS), "what to train"),
        "epochs": (dict(type=_count, metavar="N"), "passes over the training images"),
        "batch_size": (dict(type=_count, metavar="N"), "images in a step, over all processes"),
        "lr": (dict(type=_rate, metavar="X"), "the peak learning rate"),
        "routing_iterations": (dict(type=_count, metavar="R"), "the number of squashes"),
        "dropout": (dict(type=_probability, metavar="P"), "the share of features dropped"),
        "validation": (dict(type=_whole, metavar="N"), "training images to hold out"),
        "seed": (dict(type=_whole, metavar="N"), "for weights, order, shifts and dropout"),
        "amp": (dict(action="store_true"), "compute in bfloat16, or float16 on older GPUs"),
        "compile": (dict(action="store_true"), "use torch.compile"),
    }
    for name, (kind, meaning) in options.items():
        default = "" if "action" in kind else f" (default: {getattr(Recipe, name)})"
        flag = f"--{name.replace('_', '-')}"
        train.add_argument(flag, default=argparse.SUPPRESS, help=meaning + default, **kind)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="capsroute", description="Fused dynamic routing for capsule networks.")
    parser.add_argument("--version", action="version", version=f"capsroute {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=does, description=does)
        sub.add_argument("--json", action="store_true", help="print only JSON on standard output")
        if name != "info":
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
    _train_options(command("train", "train a CapsNet, or a CNN to compare it with"))
    evaluate = command("evaluate", "measure a run's accuracy on the test set")
    evaluate.add_argument("run", type=Path, metavar="RUN")
    evaluate.add_argument("--rotations", action="store_true", help="also turn the images, to ±60°")
    predict = command("predict", "classify pictures with a run's model")
    predict.add_argument("run", type=Path, metavar="RUN")
    predict.add_argument("images", type=Path, nargs="+", metavar="IMAGE")
    report = command("report", "draw runs as PNG figures")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument("--out", type=Path, help="where to (default: figures, in the first RUN)")
    for sub in (evaluate, report):
        sub.add_argument("--data", help=f"{_DATA} (default: the run's own)")
    return parser.parse_args(argv)
