"""Measure workloads, contenders taking turns in one process, into this machine's result file.

python -m benchmarks.run shapes layers training inference
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from capsroute import machine
from capsroute.bench import contenders, report, timing
from capsroute.bench.contenders import PASSES, Contest
from capsroute.bench.workloads import SHAPES, Workload
from capsroute.training.precision import Precision
from capsroute.training.ranks import Ranks

from . import capsnet, convcaps, gpu_parts, large_layer, plans, ratios, results_file
from .workloads import LARGEST_DIFFERENCE, SUITES, WORKLOADS, Variant

OTHER_TARGETS = (
    "training",
    "convcaps",
    "inference",
    "large-layer",
    "plans",
    "profile",
    "methods",
    "epoch",
)
# For each precision: the end of its entries' names, and whether it is that of `--amp`.
PRECISIONS = {"cpu": {"": False}, "cuda": {"": False, results_file.AMP: True}}


def measure_training(
    target: str, device: torch.device, amp: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    if target == "training":
        yield target, capsnet.measure(device, amp)
    elif target == "profile":
        for name in gpu_parts.PROFILED:
            yield f"profile:{name}", gpu_parts.by_kernel(capsnet.step(name, device, amp=amp))
    elif target == "methods":
        half = Precision.mixed(Ranks(device)).dtype
        yield target, gpu_parts.measure_methods(device, half if amp and half else torch.float32)
    else:
        yield target, gpu_parts.measure_epochs(device, amp)


def measure(target: str, device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    """The entries of one target, by name."""
    if target in ("training", "profile", "methods", "epoch"):
        for ending, amp in PRECISIONS[device.type].items():
            for name, figures in measure_training(target, device, amp):
                yield name + ending, figures
    elif target == "inference":
        for batch_size in capsnet.INFERENCE_BATCHES:
            yield f"inference:{batch_size}", capsnet.measure_inference(device, batch_size)
    elif target == "convcaps":
        yield target, convcaps.measure(device)
    elif target == "large-layer":
        yield target, large_layer.measure()
    elif target == "plans":
        for name, shape in SHAPES.items():
            yield f"{name}:plans", plans.measure(Workload(shape), device)
    else:
        workload = WORKLOADS[target]
        # Of a variant, only the fastest plain contender is shown.
        group = ratios.side if isinstance(workload, Variant) else report.kind
        yield target, contenders.measure(workload, device, group)


def show(name: str, figures: dict[str, Any]) -> bool:
    """Print an entry. False if its contenders' results disagree."""
    agreed = True
    for which in [which for which in PASSES if which in figures] or [""]:
        race = figures.get(which, figures)
        words = []
        for contender, f in race.items():
            words.append(
                f"{contender} {report.duration(report.waited(f)) if isinstance(f, dict) else f}"
            )
            if isinstance(f, dict) and not f.get("difference", 0) <= LARGEST_DIFFERENCE:
                words[-1] += " WRONG"
                agreed = False
        ratio = f" ({ratios.speedup(race):.2f}×)" if "ours" in race else ""
        print(f"{name} {which}".strip() + f"{ratio}: {', '.join(words)}", flush=True)
    return agreed


def _compile(target: str, contender: str, amp: bool, device: torch.device) -> None:
    if target == "training":
        capsnet.step(contender, device, amp=amp)
    elif target == "convcaps":
        convcaps.step(contender, device)
    elif target == "inference":
        for batch_size in capsnet.INFERENCE_BATCHES:
            capsnet.inference(contender, device, batch_size)
    else:
        contest = Contest(WORKLOADS[target], device)
        for which in PASSES:
            contest.call(contender, which)()


def warm(targets: list[str], device: torch.device, jobs: int) -> None:
    """Fill torch.compile's disk cache from parallel processes. The kernels need not be built."""
    names = {
        "training": tuple(
            {name.removesuffix("/graph") for name in capsnet.STEP_CONTENDERS[device.type]}
        ),
        "convcaps": convcaps.CONTENDERS,
        "inference": capsnet.INFERENCE_CONTENDERS,
    }
    for target, workload in WORKLOADS.items():
        names[target] = tuple(contenders.names(workload, torch.device("cpu")))
    tasks = [
        (target, name, amp)
        for target in targets
        for name in names.get(target, ())
        for amp in (PRECISIONS[device.type].values() if target == "training" else [False])
        if name.startswith("compile")
    ]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_compile, *task, device) for task in tasks]:
            future.result()


def forget_gpu_tuning() -> None:
    """Make torch.compile tune its kernels again, so that no choice made on a busy GPU slows it."""
    cache = results_file.ROOT / "build" / "inductor"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    for choice in cache.rglob("*.best_config"):
        choice.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "targets",
        nargs="+",
        choices=[*SUITES, *OTHER_TARGETS, *WORKLOADS],
        metavar="TARGET",
        help=f"{', '.join([*SUITES, *OTHER_TARGETS])}, or one like mnist:plain",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--commit", help="the commit to record, where there is no git checkout")
    parser.add_argument("--out", type=Path, help="another result file to add to")
    parser.add_argument("--warm", type=int, metavar="JOBS", help="only compile the baselines")
    parser.add_argument(
        "--default-allocator", action="store_true", help="leave malloc as it is, on the CPU"
    )
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    targets = [t for name in arguments.targets for t in SUITES.get(name, [name])]
    if device.type == "cuda":
        forget_gpu_tuning()
        torch.backends.cudnn.benchmark = True
    if arguments.warm:
        warm(targets, device, arguments.warm)
        return 0
    out = results_file.ResultFile(device.type, arguments.out, arguments.commit)
    kept = device.type == "cuda" or (not arguments.default_allocator and timing.keep_pages())
    out.record("machine", machine.describe())
    agreed = []
    for target in targets:
        for name, figures in measure(target, device):
            out.record(name if kept else name + results_file.DEFAULT_ALLOCATOR, figures)
            agreed.append(show(name, figures))
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
