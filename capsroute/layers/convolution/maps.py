"""What every method knows of a convolution: its options, and the sizes and layout of its maps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.autograd import Operation, Tensors


class Options(NamedTuple):
    stride: int
    channels_last: bool  # the layout of the result
    bias: Tensor | None


def plain(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    """Under autocast `x` has been cast already, and the parameters have not."""
    bias = None if options.bias is None else options.bias.to(x.dtype)
    return (F.conv2d(x, weight.to(x.dtype), bias, options.stride),)


def operation(name: str, kept: tuple[str, ...]) -> Operation:
    return Operation(
        name,
        Options,
        operands=("x", "weight"),
        results=("y",),
        kept=kept,
        differentiable=("x", "weight", "bias"),
        plain=plain,
    )


def _is_channels_last(x: Tensor) -> bool:
    _, channel, row, column = x.stride()
    return bool(0 < channel <= column <= row and channel < row)


def options_for(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Options:
    # As with conv2d, the result is channels-last if either factor is.
    return Options(stride, _is_channels_last(x) or _is_channels_last(weight), bias)


def are_well_formed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel is square and the sizes fit. Bad input is left to get conv2d's message."""
    N, C, k, width = weight.shape
    return (
        k == width
        and x.dim() == 4
        and x.shape[1] == C
        and x.shape[2] >= k
        and x.shape[3] >= k
        and (bias is None or bias.shape == (N,))
    )


def result_shape(x: Tensor, weight: Tensor, stride: int) -> tuple[int, int, int, int]:
    N, _, k, _ = weight.shape
    return x.shape[0], N, (x.shape[2] - k) // stride + 1, (x.shape[3] - k) // stride + 1


def reach(x: Tensor, weight: Tensor, stride: int) -> tuple[int, int]:
    """The rows and columns of `x` without the last ones, which no window reaches."""
    h, w = (x.shape[d] - (x.shape[d] - weight.shape[d]) % stride for d in (2, 3))
    return h, w


def windows(x: Tensor, k: int, stride: int) -> Tensor:
    """A view [B, C, rows, columns, k, k]."""
    return x.unfold(2, k, stride).unfold(3, k, stride)


def layout(options: Options) -> torch.memory_format:
    return torch.channels_last if options.channels_last else torch.contiguous_format


def _new_maps(options: Options, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout(options))


def new_result(options: Options, x: Tensor, weight: Tensor) -> Tensor:
    return _new_maps(options, x, result_shape(x, weight, options.stride))


def new_gradients(options: Options, x: Tensor, weight: Tensor, *rest: object) -> Tensors:
    """For the arguments of a backward operator, which end with the three `wanted` flags."""
    want_x, want_weight, want_bias = rest[-3:]
    return (
        _new_maps(options, x, x.shape) if want_x else x.new_empty(0),
        torch.empty_like(weight) if want_weight else weight.new_empty(0),
        weight.new_empty(weight.shape[0] if want_bias else 0),
    )


def laid_out_as(blank: Tensor, result: Tensor) -> Tensor:
    """`result` as the fake kernel promises it, or an empty `blank` itself."""
    if blank.numel() == 0:
        return blank
    same = (result.stride(), result.dtype) == (blank.stride(), blank.dtype)
    return result if same else blank.copy_(result)
