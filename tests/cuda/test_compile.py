"""What the CUDA compiler makes of the kernels. Needs nvcc, but no GPU."""

import pytest

from benchmarks import instructions
from benchmarks.instructions import CSRC, Variant

pytestmark = pytest.mark.toolchain

# Each source and its number of kernels.
KERNELS = {
    **{f"routing/kernels_{dtype}.cu": 14 for dtype in ("float32", "bfloat16", "float16")},
    "layer/layer.cu": 24,
    "convolution/transform.cu": 16,
    "convolution/outliers.cu": 3,
    "vectors/squash.cu": 4,
    "vectors/margin.cu": 1,
}
# The most instructions in a narrow or wide form's loops. In backward that is the last but one,
# which runs for every iteration, and then the last, which writes the gradient.
LONGEST_LOOPS = {
    Variant("forward", "narrow", False, 16): [401],
    Variant("forward", "wide", False, 16): [557],
    Variant("backward", "narrow", False, 16): [524, 772],
    Variant("backward", "wide", False, 16): [683, 913],
    Variant("forward", "narrow", True, 16): [600],
    Variant("forward", "wide", True, 16): [600],
    Variant("backward", "narrow", True, 16): [750, 1150],
    Variant("backward", "wide", True, 16): [750, 1300],
}


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 100, 120])
@pytest.mark.parametrize("source", KERNELS)
def test_no_spill_and_no_stack_frame(source, architecture, tmp_path):
    usage = instructions.compile_cubin(CSRC / "cuda" / source, f"sm_{architecture}", tmp_path / "k")
    assert len(usage) == KERNELS[source]
    assert {name: used for name, used in usage.items() if any(used[:3])} == {}


def test_the_fast_forms_keep_to_their_counts(tmp_path):
    cubin = tmp_path / "k"
    usage = instructions.compile_cubin(instructions.FLOAT32, "sm_90", cubin)
    counts = instructions.count(cubin, usage)
    for variant, limits in LONGEST_LOOPS.items():
        registers, loops = counts[variant]
        assert registers <= {"forward": 128, "backward": 168}[variant.direction], variant
        for length, limit in zip(loops[-len(limits) :], limits, strict=True):
            assert length <= limit, variant
