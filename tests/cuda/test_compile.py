"""What the CUDA compiler reports about the kernels. Needs nvcc, but no GPU."""

import os
import re
import subprocess

import pytest
from emulator.build import CSRC

pytestmark = pytest.mark.toolchain

# Each source and its number of kernels, so that no function is left out of line.
KERNELS = {
    **{f"routing/kernels_{dtype}.cu": 6 for dtype in ("float32", "bfloat16", "float16")},
    "layer/layer.cu": 24,
    "convolution/transform.cu": 16,
    "convolution/outliers.cu": 3,
    "vectors/squash.cu": 4,
    "vectors/margin.cu": 1,
}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("source", KERNELS)
def test_no_spill_and_no_stack_frame(source, architecture):
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", f"-arch={architecture}", "-cubin", "-Xptxas=-v"]
    report = subprocess.check_output(
        ["nvcc", *flags, CSRC / "cuda" / source, "-o", os.devnull],
        stderr=subprocess.STDOUT,
        text=True,
    )
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    assert usage == [("0", "0", "0")] * KERNELS[source], report
    assert "warning" not in report
