"""Builds the CPU and CUDA modules, leaving out one that this machine has no tools for."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
# The LibTorch stable ABI as of torch 2.11, so that one build survives a torch upgrade.
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
HOST_FLAGS = ["-fvisibility=hidden", "-g0"]
REINSTALL = "reinstall from the checkout with `pip install --no-build-isolation --no-cache-dir .`"


def why_no_compiler() -> str | None:
    if sys.platform == "win32":
        return "the kernels need GCC or Clang, not MSVC; install capsroute under WSL"
    compiler = cpp_extension.get_cxx_compiler().split()[0]
    if shutil.which(compiler) is None:
        return f"the build found no C++ compiler ({compiler}); install g++ and {REINSTALL}"
    return None


def run_nvcc(*arguments: str) -> str:
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    return subprocess.check_output([nvcc, *arguments], stderr=subprocess.STDOUT, text=True)


def why_no_cuda() -> str | None:
    if os.environ.get("CAPSROUTE_SKIP_CUDA") == "1":
        return f"it was built with CAPSROUTE_SKIP_CUDA=1; unset that and {REINSTALL}"
    if torch.version.cuda is None:
        return (
            f"it was built beside torch {torch.__version__}, which has no CUDA;"
            f" install a CUDA build of torch and {REINSTALL}"
        )
    mend = f"point CUDA_HOME at a CUDA {torch.version.cuda} toolkit and {REINSTALL}"
    if not cpp_extension.CUDA_HOME or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        return f"the build found no nvcc; {mend}"
    release = run_nvcc("--version").partition("release ")[2].partition(",")[0]
    if release.split(".")[0] != torch.version.cuda.split(".")[0]:
        return f"nvcc {release} does not match torch's CUDA {torch.version.cuda}; {mend}"
    return None


def sources(device: str) -> list[str]:
    return [
        f"csrc/bindings/{device}.cpp",
        *sorted(f for s in ("cu", "cpp") for f in glob(f"csrc/{device}/**/*.{s}", recursive=True)),
    ]


def cpu_extension() -> Extension:
    return cpp_extension.CppExtension(
        "capsroute._cpu",
        sources("cpu"),
        include_dirs=[os.path.abspath("csrc")],
        # GCC 12 warns of uninitialised values inside its own AVX-512 intrinsics.
        extra_compile_args=[*COMMON_FLAGS, *HOST_FLAGS, "-Wno-uninitialized"],
    )


def cuda_extension() -> Extension:
    # Torch takes the toolkit to be two folders above nvcc, which is wrong for a wrapper script.
    if root := re.search(r"TOP=(.+)", run_nvcc("--dryrun", "-E", "-x", "cu", os.devnull)):
        cpp_extension.CUDA_HOME = os.path.normpath(root[1])
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    flags = [*COMMON_FLAGS, "-DUSE_CUDA"]
    return cpp_extension.CUDAExtension(
        "capsroute._cuda",
        sources("cuda"),
        include_dirs=[os.path.abspath("csrc")],
        extra_compile_args={
            "cxx": flags + HOST_FLAGS,
            "nvcc": flags + [f"-Xcompiler={flag}" for flag in HOST_FLAGS],
        },
    )


# A virtual environment that is not activated has its ninja off the path.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
reasons = {"cpu": why_no_compiler(), "cuda": why_no_compiler() or why_no_cuda()}
skipped = {
    device: f"the {device.upper()} kernel is missing because {reason}"
    for device, reason in reasons.items()
    if reason
}


class Build(cpp_extension.BuildExtension):
    """Builds what it can, and records why not for the rest where the package will look."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if "cpu" in skipped:
            self.extensions = []

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("capsroute._cpu")).parent
        package.mkdir(parents=True, exist_ok=True)
        (package / "_skipped.json").write_text(json.dumps(skipped, indent=2) + "\n")
        for device, reason in skipped.items():
            print(f"capsroute: {reason}", file=sys.stderr)
            # What an earlier build left here would hide the record, and may be out of date.
            Path(self.get_ext_fullpath(f"capsroute._{device}")).unlink(missing_ok=True)


setup(
    # The CPU module is always listed: with no extension at all, setuptools would not run Build.
    ext_modules=[cpu_extension()] + ([] if "cuda" in skipped else [cuda_extension()]),
    cmdclass={"build_ext": Build},
)
