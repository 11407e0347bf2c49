"""Compiles the real CUDA source for the host, keeping each object file by its content."""

import hashlib
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import cpp_extension

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CACHE = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# A vector access at an address that is not a multiple of its size faults, as on a GPU.
KERNEL_FLAGS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


def _make(suffix, arguments, inputs):
    digest = hashlib.sha256(f"{torch.__version__} {sysconfig.get_python_version()}".encode())
    digest.update(" ".join(map(str, arguments)).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    target = CACHE / f"{digest.hexdigest()[:20]}{suffix}"
    with FileLock(f"{target}.lock"):
        if not target.exists():
            partial = target.with_suffix(".partial")
            compiler = cpp_extension.get_cxx_compiler()
            subprocess.run([compiler, *arguments, "-o", partial], check=True)
            partial.rename(target)
    return target


def _compile(source, csrc):
    includes = [csrc, *cpp_extension.include_paths(), sysconfig.get_path("include")]
    arguments = [*FLAGS, "-DTORCH_TARGET_VERSION=0x020b000000000000", *(f"-I{i}" for i in includes)]
    headers = [*csrc.glob("common/*.h"), *csrc.glob("cuda/*/*.h"), *HERE.glob("*.h")]
    if source.suffix == ".cu":
        arguments += [*KERNEL_FLAGS, "-include", HERE / "primitives.h", "-x", "c++"]
        headers += [*csrc.glob("cuda/device/*.cuh"), *source.parent.glob("*.cuh")]
    elif source.name == "module.cpp":
        headers += csrc.glob("bindings/**/*.h")
    return _make(".o", [*arguments, "-c", source], [source, *sorted(headers)])


def build(altered=None, csrc=CSRC):
    """The path of the emulator's module. One source, named as under cuda/, may be from `csrc`."""
    CACHE.mkdir(parents=True, exist_ok=True)
    sources = [*HERE.glob("*.cpp"), *CSRC.glob("cuda/*/*.cu"), *CSRC.glob("cuda/*/*.cpp")]
    left_out = {CSRC / "cuda" / name for name in ("routing/launch.cpp", altered) if name}
    # First, so that the linker takes its copy of any template that other sources share.
    units = [(csrc / "cuda" / altered, csrc)] if altered else []
    units += [(source, CSRC) for source in sorted(sources) if source not in left_out]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda unit: _compile(*unit), units))
    libraries = [f"-L{folder}" for folder in cpp_extension.library_paths()]
    return _make(".so", ["-shared", *objects, *libraries, "-ltorch_cpu"], [])
