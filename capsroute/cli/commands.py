"""The commands about the kernels. Each shows its findings, and returns them for --json."""

import itertools
from argparse import Namespace
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from .. import check as checks
from .. import machine
from ..bench import contenders, report, timing
from ..bench.workloads import Workload
from ..errors import UserError
from ..models import CapsNet
from ..ops.backend import backend_of
from ..ops.methods import for_a_graph
from ..training.recipe import Recipe
from . import races

Findings = dict[str, Any]


def _require_kernel(device: torch.device) -> None:
    if reason := backend_of(device).why_missing(device):
        raise UserError(reason)


def info(arguments: Namespace, console: Console) -> Findings:
    facts = machine.describe()
    cpu, cuda = facts["cpu"], facts["cuda"]
    table = Table.grid(Column(style="bold", no_wrap=True), padding=(0, 2))
    for name in ("capsroute", "torch", "python", "platform"):
        table.add_row(name, facts[name])
    table.add_row("CPU", f"{cpu['name']}, {cpu['threads']} threads")
    table.add_row(
        "CPU kernel",
        cpu.get("missing")
        or f"built; using {cpu['instruction_set']} (of {', '.join(cpu['instruction_sets'])})",
    )
    table.add_row("CUDA kernel", cuda.get("missing") or f"built for {cuda['architectures']}")
    for index, gpu in enumerate(cuda["gpus"]):
        state = gpu["missing"] or "the kernel runs"
        table.add_row(f"GPU {index}", f"{gpu['name']}, capability {gpu['capability']}: {state}")
    if not cuda["gpus"]:
        table.add_row("GPU", "none visible")
    console.print(table)
    return facts


def check(arguments: Namespace, console: Console) -> Findings:
    _require_kernel(arguments.device)
    with console.status(f"Checking the kernels on {arguments.device}"):
        outcomes = sorted(checks.check(arguments.device), key=lambda outcome: outcome.path)
    table = Table("Kernel path", "Cases", "Worst error / allowed", box=None)
    counts = {}
    for path, group in itertools.groupby(outcomes, lambda outcome: outcome.path):
        shares = [outcome.share for outcome in group]
        counts[path] = len(shares)
        table.add_row(path, str(len(shares)), f"{max(shares):.2f}")
    console.print(table)
    failures = [
        f"{outcome.path}: {outcome.case}: {outcome.tensor} at {outcome.share:.3g} of its allowance"
        for outcome in outcomes
        if not outcome.passed
    ]
    for failure in failures:
        console.print(failure, style="red", soft_wrap=True)
    console.print(f"{len(outcomes) - len(failures)} of {len(outcomes)} match the float64 reference")
    return {"device": str(arguments.device), "cases": counts, "failures": failures}


def bench(arguments: Namespace, console: Console) -> Findings:
    device, shape = arguments.device, arguments.shape
    _require_kernel(device)
    kept = device.type == "cpu" and timing.keep_pages()
    with console.status("Compiling the baselines and timing"):
        result = contenders.measure(Workload(shape), device)
    console.print(f"Votes {list(shape)}, float32, r = 3, on {device}")
    if kept:
        console.print("The allocator keeps its pages, so no contender pays for page faults")
    for which, title in report.PASS_TITLES.items():
        numbers = (Column(name, justify="right") for name in ("Time", "× ours", "Peak memory"))
        table = Table(Column(title, min_width=26), *numbers, box=None)
        for kind, figures in report.best_of_each_kind(result[which]).items():
            table.add_row(
                report.KIND_TITLES[kind],
                report.duration(report.waited(figures)),
                f"{report.waited(figures) / report.waited(result[which]['ours']):.2f}",
                report.memory(figures["peak_bytes"]) if "peak_bytes" in figures else "",
            )
        console.print("", table)
    if backend_of(device).is_gpu:
        with console.status("Racing CapsNet's methods"), races.allowed(device), for_a_graph():
            CapsNet().to(device)(torch.rand(Recipe.batch_size, 1, 28, 28, device=device))
        console.print()
        console.print("In a CapsNet, the GPU's time for forward with backward:")
        result["methods"] = races.show(console)
    return result
