"""Build for the visible GPU, check and time the CUDA kernels, and write one result file.

    python3 -m scripts.gpu_check [STAGE ...] [--out FILE] [--commit COMMIT]

It needs no network. A failing stage does not stop the later ones. Each model of GPU has a file
of its own, in which a stage replaces only what it measures.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.results_file import ROOT, STAGE, ResultFile

Commands = dict[str, list[str]]

LOGS = ROOT / "build" / "gpu-check"
CORES = os.cpu_count() or 1
# Each process holds a context and some gigabytes of the GPU's memory.
GPU_PROCESSES = min(CORES, 12)
LINES_SHOWN = 16


def python(arguments: str) -> list[str]:
    return [sys.executable, *shlex.split(arguments)]


def sanitizer(tool: str) -> list[str]:
    # The kernels check their own API calls, and torch makes some that are meant to fail.
    options = "--error-exitcode 1 --print-limit 20 --report-api-errors no"
    return [
        *shlex.split(f"compute-sanitizer --tool {tool} --kernel-name kns=capsroute {options}"),
        *python("-m pytest -q -p no:cacheprovider -m gpu"),
        *("tests/cuda", "tests/ops/test_squash.py", "tests/ops/test_maps.py"),
        *("-k", "test_small or bad_value or any_axis or test_margin_loss"),
    ]


def stages(out: ResultFile) -> dict[str, Commands]:
    """Each stage's commands, which run side by side. A stage that times has only one."""

    def timed(target: str) -> list[str]:
        options = ["--out", str(out.path.resolve()), "--commit", out.commit]
        return [*python(f"-m benchmarks.run {target} --device cuda"), *options]

    def warm(targets: str) -> list[str]:
        return python(f"-m benchmarks.run {targets} --device cuda --warm {GPU_PROCESSES}")

    return {
        "build": {"build": python("setup.py build_ext --inplace")},
        "check": {"check": python("-m capsroute check --device cuda")},
        "tests": {"tests": python(f"-m pytest -q -m gpu -n {min(CORES, 8)}")},
        "sanitizer": {tool: sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")},
        "warm": {"warm": warm("training shapes mnist:layer")},
        "warm-options": {"warm-options": warm("options")},
        "plans": {"plans": timed("plans")},
        "benchmark": {"benchmark": timed("shapes mnist:layer")},
        "training": {"training": timed("training")},
        "profile": {"profile": timed("profile")},
        "methods": {"methods": timed("methods epoch")},
        "options": {"options": timed("options")},
        "warm-layouts": {"warm-layouts": warm("layouts")},
        "layouts": {"layouts": timed("layouts")},
    }


# Stages of one group run side by side when they are asked for together.
GROUPS = (
    ("build", "warm"),
    ("check", "tests", "sanitizer"),
    ("training",),
    ("profile",),
    ("methods",),
    ("benchmark",),
    ("warm-options",),
    ("options",),
    ("plans",),
    ("warm-layouts",),
    ("layouts",),
)
OPTIONAL = ("plans", "warm-layouts", "layouts")


def execute(name: str, command: list[str], logs: Path, limit: float) -> dict[str, Any]:
    """Run `command` to its end or for `limit` seconds, and show the end of its output."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"}
    if name == "memcheck":
        # Inside one of the allocator's large blocks, a stray access would go unseen.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    log, start = logs / f"{name}.log", time.monotonic()
    with log.open("w") as output:
        limited = ["timeout", "--kill-after=5", str(limit), *command]
        code = subprocess.call(limited, stdout=output, stderr=output, cwd=ROOT, env=environment)
    status = {0: "passed", 124: "timed out"}.get(code, "failed")
    seconds = round(time.monotonic() - start)
    lines = log.read_text(errors="replace").replace(f"{ROOT}/", "").splitlines()
    quiet = code == 0 and name.startswith(("build", "warm"))
    tail = [] if quiet else [line[:200] for line in lines[-LINES_SHOWN:]]
    print("\n   ".join([f"== {name}: {status} in {seconds} s", *tail]), flush=True)
    return {"status": status, "seconds": seconds, "last_lines": tail[-2:]}


def run_together(commands: Commands, out: ResultFile, logs: Path, limit: float) -> bool:
    with ThreadPoolExecutor(len(commands)) as pool:
        names = {pool.submit(execute, *item, logs, limit): item[0] for item in commands.items()}
        for finished in as_completed(names):
            out.record(STAGE + names[finished], finished.result())
    return all(finished.result()["status"] == "passed" for finished in names)


def main() -> int:
    names = [name for group in GROUPS for name in group]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "stages",
        nargs="*",
        default=[name for name in names if name not in OPTIONAL],
        help=f"any of {', '.join(names)}; by default all but {', '.join(OPTIONAL)}",
    )
    parser.add_argument("--out", type=Path, help="another result file to add to")
    parser.add_argument("--logs", type=Path, default=LOGS, help="the folder for full logs")
    parser.add_argument("--commit", help="the commit to record, where there is no git checkout")
    parser.add_argument("--limit", type=float, default=600, help="seconds allowed to a stage")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"no stage is called {', '.join(sorted(unknown))}")

    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")

    out = ResultFile("cuda", arguments.out, arguments.commit)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    every_stage, passed = stages(out), True
    for group in GROUPS:
        chosen = [every_stage[name] for name in group if name in arguments.stages]
        if commands := {name: command for stage in chosen for name, command in stage.items()}:
            passed &= run_together(commands, out, arguments.logs, arguments.limit)
    print(f"gpu-check {'passed' if passed else 'FAILED'}: see {out.path} and {arguments.logs}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
