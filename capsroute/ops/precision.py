"""Torch's settings for the precision of float32 matrix products, which are process-wide."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_backends: Any = torch.backends
_changing = threading.Lock()


def float32_precisions() -> tuple[str, str]:
    """Of CUDA's convolutions and of its matrix products. By default only the first is "tf32"."""
    return _backends.cudnn.conv.fp32_precision, _backends.cuda.matmul.fp32_precision


@contextlib.contextmanager
def precision_of(library: Any, precision: str) -> Iterator[None]:
    """Set one of the libraries in `torch.backends` to "ieee" or "tf32" for a while."""
    before = library.fp32_precision
    library.fp32_precision = precision
    try:
        yield
    finally:
        # Reading gives an inherited value too. Writing that back would end the inheriting.
        library.fp32_precision = "none"
        if library.fp32_precision != before:
            library.fp32_precision = before


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Make float32 matrix products exact float32, where the user has allowed TF32 or bfloat16."""
    with precision_of(_backends.cuda.matmul, "ieee"), precision_of(_backends.mkldnn.matmul, "ieee"):
        # Torch has an older setting too, which can be read only while the newer do not exceed it.
        older = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(older)


def convolution_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b` on a GPU as part of a convolution, so in the precision that cuDNN's would have."""
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False), _changing:
        wanted, usual = float32_precisions()
        if a.dtype != torch.float32 or (wanted == "tf32") == (usual == "tf32"):
            return torch.matmul(a, b, out=out)
        with precision_of(_backends.cuda.matmul, "tf32" if wanted == "tf32" else "ieee"):
            return torch.matmul(a, b, out=out)
