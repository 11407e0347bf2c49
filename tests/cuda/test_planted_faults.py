"""The emulator finds faults: each of these, planted in the real source, fails a test."""

import shutil
import subprocess
import sys

import pytest
from emulator.build import CACHE, CSRC, build
from harness import ROOT

pytestmark = pytest.mark.faults

ROUTING, LAYER = "routing/kernels_float32.cu", "layer/layer.cu"
TRANSFORM, OUTLIERS = "convolution/transform.cu", "convolution/outliers.cu"
SQUASH, MARGIN = "vectors/squash.cu", "vectors/margin.cu"


def path(name, variant="plain"):
    return f"cuda/test_paths.py::test_emulated[{variant}-{name}]"


ORDERS = "cuda/test_layer.py::test_no_order_of_threads_changes_a_bit"
SPECTRAL = "cuda/test_conv_methods.py::test_small_values_and_gradients[emulated-an even kernel]"
POISONED = "cuda/test_conv_methods.py::test_a_bad_value_spoils_only_its_windows[emulated-x-inf]"

# For each source that is compiled again, and each of its faults: the file, the right text, the
# wrong text, and a test that must notice.
FAULTS = {
    ROUTING: {
        "block barrier removed": (
            "routing/capsules.cuh",
            "  block_sync();\n",
            "",
            path("ragged step"),
        ),
        "exit barrier removed": (
            "routing/reduction.cuh",
            "if (plan().team == Team::kCluster) cluster_sync();",
            "",
            path("cluster"),
        ),
        "one row too many": (
            "routing/thread_map.cuh",
            "< Index(sweep.rows)",
            "<= Index(sweep.rows)",
            path("ragged step", "options"),
        ),
        "a word past the mask's end": (
            "routing/stage.cuh",
            "wanted & (uint32_t(word) == array.cut_word)",
            "false",
            path("one warp", "options"),
        ),
        "one copy not awaited": (
            "routing/pipeline.cuh",
            "wait_for_copies<1>",
            "wait_for_copies<2>",
            path("two stages"),
        ),
    },
    LAYER: {
        "one exchange for two": (
            "layer/sweep.cuh",
            "(step & 1) * plan.threads",
            "0",
            f"{ORDERS}[many ranges]",
        ),
        "logits overwritten early": (
            "layer/sweep.cuh",
            "block_sync();  // all have read",
            "// ",
            f"{ORDERS}[as MNIST]",
        ),
        "lone stage not awaited": (
            "layer/sweep.cuh",
            "plan.stages == 1",
            "false",
            f"{ORDERS}[one stage]",
        ),
        "masked inputs copied": (
            "layer/pack.cuh",
            "job.is_live(sample, i)",
            "job.exists(sample)",
            f"{ORDERS}[many ranges]",
        ),
        "a slice counted twice": (
            "layer/rule.cuh",
            "range += slices",
            "++range",
            f"{ORDERS}[many ranges]",
        ),
        "an odd input counted twice": (
            "layer/gradients.cuh",
            "matrix >= plan.matrices || ",
            "",
            f"{ORDERS}[as MNIST]",
        ),
    },
    TRANSFORM: {
        "pairs overwritten early": (TRANSFORM, "block_sync();  // all have read", "// ", SPECTRAL),
        "one column too many": (TRANSFORM, "x >= columns", "x > columns", SPECTRAL),
    },
    OUTLIERS: {
        "squares read early": (
            OUTLIERS,
            "  block_sync();\n",
            "",
            "cuda/test_conv_methods.py::test_only_unsafe_samples_are_flagged[emulated]",
        ),
        "one window too many": (OUTLIERS, "y >= i * s + k", "y > i * s + k", POISONED),
        "every sample added": (OUTLIERS, "return !call.flags[sample];", "return false;", POISONED),
    },
    SQUASH: {
        "idle lanes write": (
            "device/spread.cuh",
            "real ? length : 0",
            "length + !real",
            "ops/test_squash.py::test_along_an_axis_the_gradient_keeps_its_digits[emulated]",
        ),
    },
    MARGIN: {
        "idle lanes lead": (
            "device/spread.cuh",
            "real && lane == 0",
            "lane == 0",
            "ops/test_squash.py::test_margin_loss[emulated-indices-(1, 1, 1)-torch.float32]",
        ),
    },
}

RUN = """
import sys, pytest, emulator
emulator.build = lambda: sys.argv[1]
emulator.module()
print("loaded", flush=True)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def run_tests(module, *tests):
    """In a process of its own, since a guard page ends it."""
    command = [sys.executable, "-c", RUN, module, *tests]
    run = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert run.stdout.startswith("loaded\n"), run.stderr
    return run


def test_the_true_source_passes():
    run = run_tests(build(), *{fault[3] for faults in FAULTS.values() for fault in faults.values()})
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("source", "fault"), [(source, fault) for source in FAULTS for fault in FAULTS[source]]
)
def test_a_planted_fault_fails(source, fault):
    name, right, wrong, test = FAULTS[source][fault]
    altered = shutil.copytree(CSRC, CACHE / fault.replace(" ", "_"), dirs_exist_ok=True)
    text = (CSRC / "cuda" / name).read_text()
    assert text.count(right) == 1
    (altered / "cuda" / name).write_text(text.replace(right, wrong))

    run = run_tests(build(source, altered), test)
    assert run.returncode < 0 or "1 failed" in run.stdout, run.stdout
