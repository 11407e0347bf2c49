"""The compiled steps that the convolutions are made of, on float32 CPU tensors."""

import torch
from torch import Tensor

from ...ops.backend import CPU, define

# As in csrc/cpu/convolution/steps.h.
ROW_MULTIPLE = 16

_multiply = define("multiply_batch(Tensor a, Tensor b, Tensor(a!) out, bool accumulate) -> ()")
# Writes spectra [F, M, N] from maps [M, N, h, w], or with `back` applies the transpose.
transform = define(
    "transform(Tensor(a!) maps, Tensor(b!) spectra, Tensor down, Tensor across, bool back) -> ()"
)


def are_fast() -> bool:
    """Whether the instruction set in use is wide enough to beat conv2d."""
    return bool(CPU.module.instruction_set() != "baseline")


def product(a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> Tensor:
    """Write or add `a @ b` to `out`, all batches of matrices. Only `a` may have any strides."""
    _multiply(a, b, out, accumulate)
    return out


def matrices(count: int, rows: int, columns: int) -> Tensor:
    """Working memory, padded so that neither rows nor matrices compete for a cache's sets."""
    row = (columns // ROW_MULTIPLE | 1) * ROW_MULTIPLE
    buffer = torch.empty(count, rows | 1, row, dtype=torch.float32, device="cpu")
    return buffer[:, :rows, :columns]
