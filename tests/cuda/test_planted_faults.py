"""The emulator finds faults: each of these, planted in the real source, fails the path tests."""

import shutil
import subprocess
import sys

import pytest
from emulator.build import CACHE, CSRC, build
from harness import ROOT

# The file, the right text, the wrong text, and a path in test_paths.py that must notice.
FAULTS = {
    "block barrier removed": ("capsules.cuh", "  block_sync();\n", "", "ragged step"),
    "exit barrier removed": (
        "reduction.cuh",
        "if (plan().team == Team::kCluster) cluster_sync();",
        "",
        "cluster",
    ),
    "one row too many": ("thread_map.cuh", "? sweep.tail :", "? sweep.tail + 1 :", "ragged step"),
    "one copy not awaited": (
        "pipeline.cuh",
        "wait_for_copies<1>",
        "wait_for_copies<2>",
        "two stages",
    ),
}

RUN = """
import sys, emulator, test_paths
emulator.build = lambda: sys.argv[1]
emulator.module()
print("loaded", flush=True)
test_paths.test_emulated(sys.argv[2], "plain")
"""


def run_path(module, path):
    """In a process of its own, since a guard page ends it."""
    folders = [str(ROOT / "tests"), str(ROOT / "tests/cuda")]
    command = [sys.executable, "-c", f"import sys; sys.path += {folders!r}\n{RUN}"]
    run = subprocess.run([*command, module, path], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "loaded\n", run.stderr
    return run


def test_the_true_source_passes():
    run = run_path(build(), "cluster")
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(fault):
    name, right, wrong, path = FAULTS[fault]
    altered = shutil.copytree(CSRC, CACHE / fault.replace(" ", "_"), dirs_exist_ok=True)
    source = (CSRC / "cuda/routing" / name).read_text()
    assert source.count(right) == 1
    (altered / "cuda/routing" / name).write_text(source.replace(right, wrong))

    run = run_path(build(altered), path)
    assert run.returncode < 0 or "emulator: " in run.stderr or "seed=0: {" in run.stderr, run.stderr
