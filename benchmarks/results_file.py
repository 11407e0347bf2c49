"""The result files: one for each kind of machine, with an entry for each thing measured.

An entry holds its figures and where they came from. Measuring replaces that entry and no other.
"""

import datetime
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from capsroute import machine

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
# Ends the name of an entry that was measured without `timing.keep_pages`.
DEFAULT_ALLOCATOR = ", default allocator"
# And of one that was measured under autocast.
AMP = ", amp"
# Starts the name of an entry with the outcome of a stage of `make gpu-check`.
STAGE = "stage:"


def current_commit() -> str:
    """The last commit to the measured code, marked if that has changed since, or "unknown"."""
    if not (ROOT / ".git").exists():
        return "unknown"

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    code = ("--", "capsroute", "csrc", "setup.py")
    changed = git("status", "--porcelain", *code)
    return git("log", "-1", "--format=%h", *code) + ("-dirty" if changed else "")


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return "{name}, {threads} threads, {instruction_set}".format(**machine.describe()["cpu"])


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def published() -> dict[str, dict[str, Any]]:
    """Every committed file by its name, GPUs first."""
    contents = {path.name: read(path) for path in sorted(RESULTS.glob("*.json"))}
    return dict(sorted(contents.items(), key=lambda item: item[1]["device"] == "cpu"))


def timed() -> dict[str, dict[str, Any]]:
    """Those with timings. A GPU's file may hold only the outcomes of its checks."""
    return {
        name: content
        for name, content in published().items()
        if not all(entry.startswith(STAGE) for entry in content["entries"])
    }


def _short(number: str) -> float:
    return float(f"{float(number):.4g}")


class ResultFile:
    """The file of this machine's `device`, or the one at `path`, which must not be another's."""

    def __init__(self, device: str, path: Path | None = None, commit: str | None = None) -> None:
        self.header = {"hardware": (name := hardware(device)), "device": device}
        self.path = path or RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
        self.commit = commit or current_commit()
        if (other := self._content()["hardware"]) != name:
            raise SystemExit(f"{self.path} holds figures of {other}, not {name}; use another --out")

    def _content(self) -> dict[str, Any]:
        return read(self.path) if self.path.exists() else {**self.header, "entries": {}}

    def record(self, name: str, figures: dict[str, Any]) -> None:
        """Set one entry, replacing the file in one step."""
        content = self._content()
        content["entries"][name] = {
            "commit": self.commit,
            "date": datetime.date.today().isoformat(),
            "torch": str(torch.__version__),
            "figures": json.loads(json.dumps(figures), parse_float=_short),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")
        partial.replace(self.path)
