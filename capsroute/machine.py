"""Facts about this machine and this build, for `capsroute info` and for result files."""

import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from . import __version__
from .ops.backend import CPU, CUDA


def _cpu() -> dict[str, Any]:
    facts = {"name": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads()}
    if CPU.missing:
        return {**facts, "missing": CPU.missing}
    return {
        **facts,
        "instruction_set": CPU.module.instruction_set(),
        "instruction_sets": CPU.module.instruction_sets(),
    }


def _cuda() -> dict[str, Any]:
    gpus = [
        {
            "name": torch.cuda.get_device_name(index),
            "capability": "{}.{}".format(*torch.cuda.get_device_capability(index)),
            "missing": CUDA.why_missing(torch.device("cuda", index)),
        }
        for index in range(torch.cuda.device_count())
    ]
    facts = {"version": torch.version.cuda, "gpus": gpus}
    if CUDA.missing:
        return {**facts, "missing": CUDA.missing}
    return {**facts, "architectures": CUDA.module.ARCHITECTURES}


def describe() -> dict[str, Any]:
    """Versions, processors and kernels. `missing` says why a kernel is absent, and the fix."""
    return {
        "capsroute": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "cuda": _cuda(),
    }


def memory_limit() -> int:
    """The bytes of this machine's memory, or of its container's."""
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdecimal() else total
