"""The `capsroute` command."""

import json
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from .. import _startup
from ..errors import UserError
from ..training.ranks import own_device
from . import commands, predict, stored, train
from .arguments import parse
from .output import PlainConsole, tell

COMMANDS: dict[str, Callable[[Namespace, Console], Any]] = {
    "info": commands.info,
    "check": commands.check,
    "bench": commands.bench,
    "train": train.train,
    "evaluate": stored.evaluate,
    "predict": predict.predict,
    "report": stored.report,
    "export": stored.export,
}


def _run(argv: list[str] | None) -> int:
    arguments = parse(argv)
    if "device" in arguments and arguments.device.type == "cuda":
        if arguments.command == "train":
            arguments.device = own_device(arguments.device)
        # This opens a context, so no other GPU may be made current before it.
        torch.cuda.set_device(arguments.device)
    # Under torchrun, rank 0 speaks for the run. Beside JSON, only training shows its progress.
    speaks = arguments.command != "train" or os.environ.get("RANK", "0") == "0"
    shows = arguments.command == "train" or not arguments.json
    console = PlainConsole(stderr=arguments.json, quiet=not (speaks and shows))
    try:
        findings = COMMANDS[arguments.command](arguments, console)
    except (RuntimeError, MemoryError) as error:
        # On the CPU, torch reports a failed allocation as a plain RuntimeError.
        too_large = any(words in str(error) for words in ("allocate memory", "overflow"))
        if too_large or isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            smaller = (
                "--batch-size or --image-size" if arguments.command == "train" else "shape or batch"
            )
            raise UserError(f"out of memory; try a smaller {smaller}") from None
        raise
    if arguments.json and speaks:
        print(json.dumps(findings, indent=2))
    if arguments.command == "predict" and any("error" in item for item in findings):
        return 2
    return 1 if arguments.command == "check" and findings["failures"] else 0


def main(argv: list[str] | None = None) -> int:
    try:
        _startup.end()
        return _run(argv)
    except (UserError, OSError) as error:
        message, status = str(error), 2
    except KeyboardInterrupt as interrupt:
        message, status = "; ".join(["interrupted", *interrupt.args]), 130
    tell(message)
    return status
