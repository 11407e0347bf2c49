"""The `capsroute` command."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from ..errors import UserError
from ..training.ranks import own_device
from . import commands, stored, train
from .arguments import parse

COMMANDS: dict[str, Callable[[Namespace, Console], Any]] = {
    "info": commands.info,
    "check": commands.check,
    "bench": commands.bench,
    "train": train.train,
    "evaluate": stored.evaluate,
    "predict": stored.predict,
    "report": stored.report,
}


def _run(argv: list[str] | None) -> int:
    arguments = parse(argv)
    if "device" in arguments and arguments.device.type == "cuda":
        if arguments.command == "train":
            arguments.device = own_device(arguments.device)
        # This opens a context, so no other GPU may be made current before it.
        torch.cuda.set_device(arguments.device)
    console = Console(stderr=arguments.json, markup=False, highlight=False, emoji=False)
    # Under torchrun, rank 0 speaks for the run.
    console.quiet = arguments.command == "train" and os.environ.get("RANK", "0") != "0"
    try:
        findings = COMMANDS[arguments.command](arguments, console)
    except (RuntimeError, MemoryError) as error:
        # On the CPU, torch reports a failed allocation as a plain RuntimeError.
        too_large = any(words in str(error) for words in ("allocate memory", "overflow"))
        if too_large or isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            raise UserError("out of memory; try a smaller shape or batch") from None
        raise
    if arguments.json and not console.quiet:
        print(json.dumps(findings, indent=2))
    return 1 if arguments.command == "check" and findings["failures"] else 0


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(argv)
    except (UserError, OSError) as error:
        message, status = str(error), 2
    except KeyboardInterrupt as interrupt:
        message, status = "; ".join(["interrupted", *interrupt.args]), 130
    print(f"capsroute: {message}", file=sys.stderr)
    return status
