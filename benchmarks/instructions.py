"""The routing kernels' loops, counted in their machine code: python -m benchmarks.instructions

It needs nvcc, but no GPU. A step loop is an innermost loop that both multiplies votes and
closes a group of copies. Its count is of all the instructions between its ends, whether or not a
given call runs them.
"""

import argparse
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).parents[1] / "csrc"
FLOAT32 = CSRC / "cuda/routing/kernels_float32.cu"
# The template arguments of routing_kernel, in a mangled name.
_VARIANT = re.compile(r"routing_kernel.*PassE(\d).*FormE(\d)ELb(\d)ELi(\d)")


class Usage(NamedTuple):
    """The compiler's report on one function. All but the registers are bytes."""

    stack: int
    spill_stores: int
    spill_loads: int
    registers: int


class Variant(NamedTuple):
    direction: str
    form: str
    options: bool
    slice: int


class Counts(NamedTuple):
    registers: int
    loops: list[int]  # each step loop's instructions, in the order of the code


def compile_cubin(source: Path, architecture: str, cubin: Path) -> dict[str, Usage]:
    """Each kernel's usage, by mangled name. A warning is an error."""
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", f"-arch={architecture}", "-Werror=all-warnings"]
    command = ["nvcc", *flags, "-cubin", "-Xptxas=-v", str(source), "-o", str(cubin)]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    numbers = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes.*\n.*Used (\d+) reg"
    found = re.findall(rf"Function properties for (\S+)\s+{numbers}", report)
    return {name: Usage(*map(int, figures)) for name, *figures in found}


def disassemble(cubin: Path) -> dict[str, str]:
    """Each kernel's code, by mangled name."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    program = next(file for file in files if file.name == "nvdisasm").locate()
    listing = subprocess.check_output([str(program), "--print-code", str(cubin)], text=True)
    return dict(re.findall(r"^\.text\.(\S+):\n(.*?)(?=^//-|\Z)", listing, re.MULTILINE | re.DOTALL))


def step_loops(code: str) -> list[int]:
    """A loop runs from a label to the last branch back to it."""
    instructions: list[str] = []
    labels, ends = {}, {}
    for label, instruction in re.findall(r"^(\.L\w+):|/\*\w{4,}\*/\s+(.*);", code, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"\bBRA\b.*`\((\S+)\)", instruction)) and branch[1] in labels:
            ends[labels[branch[1]]] = len(instructions)

    def is_step(start: int, end: int) -> bool:
        body = "\n".join(instructions[start:end])
        return "LDGDEPBAR" in body and "FFMA" in body

    loops: list[range] = []
    for loop in sorted((range(*span) for span in ends.items() if is_step(*span)), key=len):
        if all(loop.stop <= other.start or other.stop <= loop.start for other in loops):
            loops.append(loop)
    return [len(loop) for loop in sorted(loops, key=lambda loop: loop.start)]


def count(cubin: Path, usage: dict[str, Usage]) -> dict[Variant, Counts]:
    counts = {}
    for name, code in disassemble(cubin).items():
        direction, form, options, quads = map(int, _VARIANT.findall(name)[0])
        variant = Variant(
            ("forward", "backward")[direction],
            ("narrow", "wide", "general")[form],
            bool(options),
            4 * quads,
        )
        counts[variant] = Counts(usage[name].registers, step_loops(code))
    return counts


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        counts = count(cubin, compile_cubin(FLOAT32, "sm_90", cubin))
    print("| Pass | Form | Options | Slice | Registers | Instructions in each step loop |")
    print("|---|---|---|---:|---:|---|")
    for (direction, form, options, size), (registers, loops) in sorted(counts.items()):
        cells = [direction, form, "yes" if options else "no", size, registers]
        print("|", *(f"{cell} |" for cell in cells), ", ".join(map(str, loops)), "|")


if __name__ == "__main__":
    main()
