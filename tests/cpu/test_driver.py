"""The CPU kernels without torch: under the sanitizers, built by Clang, and on aarch64."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT
from torch.utils import cpp_extension

pytestmark = pytest.mark.toolchain

FLAGS = ["-std=c++17", "-pthread", "-Wno-psabi", f"-I{ROOT / 'csrc'}"]
SOURCES = [ROOT / "tests/cpu/driver.cpp", *sorted(ROOT.glob("csrc/cpu/*.cpp"))]
SANITIZERS = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.parametrize(
    ("compiler", "runner"),
    [
        pytest.param(f"{cpp_extension.get_cxx_compiler()} {SANITIZERS}", "", id="sanitized"),
        pytest.param("clang++ -O3", "", id="clang"),
        pytest.param(
            "aarch64-linux-gnu-g++ -O3 -static",
            "qemu-aarch64",
            id="aarch64",
        ),
    ],
)
def test_every_build_is_clean_and_agrees_with_the_baseline(compiler, runner, tmp_path):
    def build(name, *arguments):
        subprocess.run([*compiler.split(), *FLAGS, *arguments, "-o", tmp_path / name], check=True)
        return tmp_path / name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda source: build(f"{source.stem}.o", "-c", source), SOURCES))
    command = [*runner.split(), build("driver", *objects)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("0 faults, threads used\n", "", 0)
