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

from . import capsnet, large_layer, plans, ratios, results_file
from .workloads import LARGEST_DIFFERENCE, SUITES, WORKLOADS, Variant

OTHER_TARGETS = ("training", "inference", "large-layer", "plans")


def measure(target: str, device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    """The entries of one target, by name."""
    if target == "training":
        yield target, capsnet.measure(device)
    elif target == "inference":
        for batch_size in capsnet.INFERENCE_BATCHES:
            yield f"inference:{batch_size}", capsnet.measure_inference(device, batch_size)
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
                f"{contender} {report.duration(f['median']) if isinstance(f, dict) else f}"
            )
            if isinstance(f, dict) and not f.get("difference", 0) <= LARGEST_DIFFERENCE:
                words[-1] += " WRONG"
                agreed = False
        ratio = f" ({ratios.speedup(race):.2f}×)" if "ours" in race else ""
        print(f"{name} {which}".strip() + f"{ratio}: {', '.join(words)}", flush=True)
    return agreed


def _compile(target: str, contender: str, device: torch.device) -> None:
    if target == "training":
        capsnet.step(contender, device)()
    elif target == "inference":
        for batch_size in capsnet.INFERENCE_BATCHES:
            capsnet.inference(contender, device, batch_size)()
    else:
        contest = Contest(WORKLOADS[target], device)
        for which in PASSES:
            contest.call(contender, which)()


def warm(targets: list[str], device: torch.device, jobs: int) -> None:
    """Fill torch.compile's disk cache from parallel processes. The kernels need not be built."""
    names = {"training": capsnet.CONTENDERS, "inference": capsnet.INFERENCE_CONTENDERS}
    for target, workload in WORKLOADS.items():
        names[target] = tuple(contenders.names(workload, torch.device("cpu")))
    tasks = [(t, name) for t in targets for name in names.get(t, ()) if name.startswith("compile")]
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
