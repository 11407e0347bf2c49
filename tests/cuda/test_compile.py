"""What the CUDA compiler reports about the kernels. Needs nvcc, but no GPU."""

import os
import re
import subprocess

import pytest
from emulator.build import CSRC

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_no_spill_and_no_stack_frame(dtype, architecture):
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", f"-arch={architecture}", "-cubin", "-Xptxas=-v"]
    source = CSRC / "cuda/routing" / f"kernels_{dtype}.cu"
    report = subprocess.check_output(
        ["nvcc", *flags, source, "-o", os.devnull], stderr=subprocess.STDOUT, text=True
    )
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    # Two passes in three forms, and no function left out of line.
    assert usage == [("0", "0", "0")] * 6, report
    assert "warning" not in report
