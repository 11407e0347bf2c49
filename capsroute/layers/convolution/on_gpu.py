"""An unpadded convolution on a GPU, by the method that wins the race."""

import torch
from torch import Tensor

from ...ops.autograd import Tensors
from ...ops.methods import Choice
from ...ops.votes import product_dtype
from . import gpu_patches, gpu_spectral, maps
from .maps import Options


def _channels_first(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    """cuDNN is faster in this layout on some cards, by more than the two copies cost."""
    # Unlike `contiguous`, `clone` also sets the stride of a lone channel.
    first = [factor.clone(memory_format=torch.contiguous_format) for factor in (x, weight)]
    return (maps.plain(options, *first)[0].contiguous(memory_format=maps.layout(options)),)


_CHOICE = Choice(
    "the convolution",
    Options,
    {
        "conv2d": maps.plain,
        "channels-first": _channels_first,
        "patches": gpu_patches.PATCHES.fused,
        "spectral": gpu_spectral.SPECTRAL.fused,
    },
)


def can_take(x: Tensor, weight: Tensor) -> bool:
    return (
        product_dtype(x) == product_dtype(weight) in (torch.float32, torch.bfloat16, torch.float16)
    )


def choose(options: Options, x: Tensor, weight: Tensor) -> str:
    """The method for a call that `can_take` accepts."""
    x = x.to(product_dtype(x))
    eligible = {
        "channels-first": options.channels_last,
        "patches": gpu_patches.can_take(options, weight),
        "spectral": gpu_spectral.can_take(x, weight, options.stride),
    }
    return _CHOICE.pick(tuple(name for name in eligible if eligible[name]), options, x, weight)


def convolve(options: Options, x: Tensor, weight: Tensor) -> Tensor:
    # Under autocast the weight is not cast here, since `spectral` reads it as it is.
    x = x.to(product_dtype(x))
    return _CHOICE.methods[choose(options, x, weight)](options, x, weight)[0]
