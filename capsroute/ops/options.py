"""The routing options as one record, and the checks of a public call's arguments."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

SoftmaxOver = Literal["outputs", "inputs"]
Agreement = Literal["squash", "unit", "cosine"]

# In the order of the enum in csrc/common/problem.h.
AGREEMENTS = ("squash", "unit", "cosine")
SQUASH, UNIT, COSINE = range(len(AGREEMENTS))
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Options(NamedTuple):
    """How votes are routed. csrc/bindings/options.h has the same fields in the same order."""

    r: int = 3
    outputs: int | None = None  # J, where the votes are [B, I, 1, D]
    over_inputs: bool = False
    leaky: bool = False
    detach: bool = False
    couplings: bool = False  # whether they are returned
    agreement: int = SQUASH  # an index into AGREEMENTS
    scale: float = 1.0
    accumulate: bool = True
    squash: bool = True
    bias: Tensor | None = None  # [J, D], in the votes' `real_dtype`
    logits: Tensor | None = None  # [B, I, J], likewise
    mask: Tensor | None = None  # bool [B, I]
    query: Tensor | None = None  # [B, J, D], in the votes' `real_dtype`


def has_plain_rule(options: Options) -> bool:
    """As in csrc/common/rule.h."""
    usual = options.agreement == SQUASH and options.scale == 1
    return usual and options.accumulate and options.squash and options.query is None


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that tensors of `dtype` are computed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_dense(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.is_nested:
        raise TypeError(f"{name} must be dense, got a nested tensor; pad it and pass a mask")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got {x.layout}; pass {name}.to_dense()")


def check_dtype(name: str, x: Tensor) -> None:
    if x.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {x.dtype}")


def check_count(name: str, count: Any, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {count!r}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return int(count)


def _check_flag(name: str, flag: bool) -> bool:
    if not isinstance(flag, Hashable) or flag not in {False, True}:
        raise TypeError(f"{name} must be True or False, got {flag!r}")
    return bool(flag)


def _check_scale(scale: float) -> float:
    # The default is the integer 1: with dynamic shapes, a float makes torch.compile trace twice.
    if type(scale) is not int and (isinstance(scale, bool) or not isinstance(scale, numbers.Real)):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not abs(scale) < 3.4e38:
        raise ValueError(f"scale must be finite in float32, got {scale}")
    return float(scale)


def _check_companion(name: str, x: Tensor, like: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_dense(name, x)
    if x.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{name} must be {allowed} beside {like.dtype} votes, got {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, but the votes are on {like.device}")


def _as_real(name: str, x: Tensor, like: Tensor) -> Tensor:
    """`x`, checked, in the dtype that the votes are computed in."""
    real = real_dtype(like.dtype)
    _check_companion(name, x, like, (like.dtype, real))
    return x if x.dtype == real else x.to(real)


def _broadcast_logits(logits: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if logits.dim() == 3 and logits.shape == shape:
        return logits
    pairs = zip(reversed(logits.shape), reversed(shape), strict=False)
    if logits.dim() > 3 or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"logits must broadcast to [B, I, J] = {list(shape)}, got {list(logits.shape)}"
        )
    return logits.expand(shape)


def check_options(
    like: Tensor,
    shape: Sequence[int],
    *,
    r: int,
    outputs: int | None = None,
    bias: Tensor | None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: SoftmaxOver,
    leaky: bool,
    detach: bool,
    agreement: Agreement,
    scale: float,
    accumulate: bool,
    squash: bool,
    query: Tensor | None = None,
    return_couplings: bool = False,
) -> Options:
    """The options as the kernels take them, for votes of `shape` with like's dtype and device."""
    if type(r) is not int or r < 1:
        r = check_count("r", r)
    if not type(leaky) is type(detach) is type(return_couplings) is bool:
        leaky = _check_flag("leaky", leaky)
        detach = _check_flag("detach", detach)
        return_couplings = _check_flag("return_couplings", return_couplings)
    if not type(accumulate) is type(squash) is bool:
        accumulate, squash = _check_flag("accumulate", accumulate), _check_flag("squash", squash)
    if not isinstance(agreement, str) or agreement not in AGREEMENTS:
        raise ValueError(f'agreement must be "squash", "unit" or "cosine", got {agreement!r}')
    rule = AGREEMENTS.index(agreement), _check_scale(scale), accumulate, squash
    if softmax_over not in ("outputs", "inputs"):
        raise ValueError(f'softmax_over must be "outputs" or "inputs", got {softmax_over!r}')
    B, I, J, D = shape
    if bias is not None:
        bias = _as_real("bias", bias, like)
        if bias.shape != (J, D):
            raise ValueError(f"bias must be [J, D] = {[J, D]}, got {list(bias.shape)}")
    if logits is not None:
        logits = _broadcast_logits(_as_real("logits", logits, like), (B, I, J))
    if mask is not None:
        check_dense("mask", mask)
        if mask.is_floating_point() or mask.is_complex():
            raise TypeError(f"mask must be bool or integers, got {mask.dtype}")
        mask = mask if mask.dtype == torch.bool else mask != 0
        _check_companion("mask", mask, like, (torch.bool,))
        if mask.shape != (B, I):
            raise ValueError(f"mask must be [B, I] = {[B, I]}, got {list(mask.shape)}")
    if query is not None:
        query = _as_real("query", query, like)
        if query.shape != (B, J, D):
            raise ValueError(f"query must be [B, J, D] = {[B, J, D]}, got {list(query.shape)}")
    flags = softmax_over == "inputs", leaky, detach, return_couplings
    return Options(r, outputs, *flags, *rule, bias, logits, mask, query)
