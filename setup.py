"""Builds the CPU and CUDA modules, leaving out one that this machine has no tools for."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
OLDEST_ARCHITECTURE = 75
# The LibTorch stable ABI as of torch 2.11, so that one build survives a torch upgrade.
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
HOST_FLAGS = ["-fvisibility=hidden", "-g0"]
REINSTALL = "reinstall from the checkout with `pip install --no-build-isolation --no-cache-dir .`"


class Missing(Exception):
    """Why a module cannot be built here, and how to fix that."""


def say(message: str) -> None:
    print(f"capsroute: {message}", file=sys.stderr)


def sources(device: str) -> list[str]:
    kernels = (glob(f"csrc/{device}/**/*.{end}", recursive=True) for end in ("cu", "cpp"))
    return [f"csrc/bindings/{device}.cpp", *sorted(name for names in kernels for name in names)]


def check_host_tools() -> None:
    if sys.platform == "win32":
        raise Missing("the kernels need GCC or Clang, not MSVC; install capsroute under WSL")
    compiler = cpp_extension.get_cxx_compiler().split()[0]
    if shutil.which(compiler) is None:
        raise Missing(f"the build found no C++ compiler ({compiler}); install g++ and {REINSTALL}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Missing(
            "the build found no Python.h; install Python's headers (python3-dev or python3-devel)"
            f" and {REINSTALL}"
        )


def cpu_extension() -> Extension:
    check_host_tools()
    return cpp_extension.CppExtension(
        "capsroute._cpu",
        sources("cpu"),
        include_dirs=[os.path.abspath("csrc")],
        # GCC 12 warns of uninitialised values inside its own AVX-512 intrinsics.
        # Without errno, a loop of square roots can be vectorized.
        extra_compile_args=[*COMMON_FLAGS, *HOST_FLAGS, "-Wno-uninitialized", "-fno-math-errno"],
    )


def nvcc(*arguments: str) -> str:
    """Run nvcc with the host compiler that torch will give it."""
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    command = [Path(cpp_extension.CUDA_HOME, "bin", "nvcc"), *host, *arguments]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def check_cuda_is_wanted() -> None:
    skip = os.environ.get("CAPSROUTE_SKIP_CUDA")
    if skip == "1":
        raise Missing(f"it was built with CAPSROUTE_SKIP_CUDA=1; unset that and {REINSTALL}")
    if torch.version.cuda is None:
        raise Missing(
            f"it was built beside torch {torch.__version__}, which has no CUDA;"
            f" install a CUDA build of torch and {REINSTALL}"
        )
    if skip == "auto" and not torch.cuda.is_available():
        raise Missing("no GPU was visible when it was built; run `make build` where one is")


def check_nvcc() -> None:
    fix = f"point CUDA_HOME at a CUDA {torch.version.cuda} toolkit and {REINSTALL}"
    if not cpp_extension.CUDA_HOME or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        raise Missing(f"the build found no nvcc; {fix}")
    release = nvcc("--version").partition("release ")[2].partition(",")[0]
    if release.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise Missing(f"nvcc {release} does not match torch's CUDA {torch.version.cuda}; {fix}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            (empty := Path(folder, "empty.cu")).touch()
            nvcc("-shared", "-cudart=shared", "-Xcompiler=-fPIC", str(empty), "-o", f"{empty}.so")
    except subprocess.CalledProcessError as failure:
        lines = failure.output.strip().splitlines() or [f"status {failure.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0]).split("error")[-1]
        raise Missing(
            f"nvcc {release} cannot build an empty file ({cause.strip(' :-')[:90]}); set CC to a"
            f" GCC that it supports, or {fix}"
        ) from None
    # Torch would guess the same from a table, and refuse some pairs that have just worked.
    os.environ["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"


def architecture_flags() -> list[str]:
    """Torch's choice of GPU architectures, cut down to what the kernels and this nvcc can do."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    known = [int(number) for number in re.findall(r"_(\d+)", nvcc("--list-gpu-arch"))]
    flags, too_old = set(), set()
    for flag in cpp_extension._get_cuda_arch_flags():
        number = int(re.findall(r"compute_(\d+)", flag)[0])
        if number < OLDEST_ARCHITECTURE:
            too_old.add(str(number / 10))
        elif number in known:
            flags.add(flag)
        else:
            nearest = max(older for older in known if older < number)
            flags.add(f"-gencode=arch=compute_{nearest},code=compute_{nearest}")
            say(
                f"this nvcc is too old for capability {number / 10}, so the driver will compile the"
                f" kernels at their first use; to avoid that, update the toolkit and {REINSTALL}"
            )
    limit = f"the kernels need a GPU of capability 7.5 or later, not {', '.join(sorted(too_old))}"
    if not flags:
        raise Missing(f"{limit}; for another GPU, set TORCH_CUDA_ARCH_LIST and {REINSTALL}")
    if too_old:
        say(f"{limit}, where routing will run in plain PyTorch")
    return sorted(flags)


def cuda_extension() -> Extension:
    check_host_tools()
    check_cuda_is_wanted()
    check_nvcc()
    # Torch looks for headers and libraries two folders above nvcc, which is wrong for a wrapper
    # script and for conda's layout. The nvcc under TOP itself may not work.
    tops = re.findall(r"\bTOP=(.+)", nvcc("--dryrun", "-E", "-x", "cu", os.devnull))[:1]
    flags = [*COMMON_FLAGS, "-DUSE_CUDA"]
    return cpp_extension.CUDAExtension(
        "capsroute._cuda",
        sources("cuda"),
        include_dirs=[os.path.abspath("csrc"), *(f"{top}/include" for top in tops)],
        library_dirs=[f"{top}/{folder}" for top in tops for folder in ("lib64", "lib")],
        extra_compile_args={
            "cxx": flags + HOST_FLAGS,
            "nvcc": flags + architecture_flags() + [f"-Xcompiler={flag}" for flag in HOST_FLAGS],
        },
    )


# A virtual environment that is not activated has its ninja off the path.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
extensions, skipped = [], {}
for device, extension in (("cpu", cpu_extension), ("cuda", cuda_extension)):
    try:
        extensions.append(extension())
    except Missing as reason:
        skipped[device] = f"the {device.upper()} kernel is missing because {reason}"


class Build(cpp_extension.BuildExtension):
    """Builds what it can, and records why not for the rest where the package will look."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if not extensions:
            self.extensions = []

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("capsroute._cpu")).parent
        package.mkdir(parents=True, exist_ok=True)
        (package / "_skipped.json").write_text(json.dumps(skipped, indent=2) + "\n")
        for device, reason in skipped.items():
            say(reason)
            # What an earlier build left here would hide the record, and may be out of date.
            Path(self.get_ext_fullpath(f"capsroute._{device}")).unlink(missing_ok=True)


setup(
    # With no extension listed at all, setuptools would not run Build.
    ext_modules=extensions or [Extension("capsroute._cpu", [])],
    cmdclass={"build_ext": Build},
)
