"""What tests in several folders share."""

import contextlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_script(script):
    """The words printed by a fresh interpreter, whose threads and limits are its own."""
    command = [sys.executable, "-c", f"import os, torch, capsroute\n{script}"]
    return subprocess.check_output(command, cwd=ROOT, text=True).split()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def operators_run():
    """Count the calls that reach capsroute's operators, from compiled code too."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(e.name for e in profile.function_events if e.name.startswith("capsroute::"))
