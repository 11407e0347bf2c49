"""Refusing a run that cannot fit in memory, before any is spent on it."""

import torch
from torch import Tensor

from ..errors import UserError
from ..machine import memory_limit
from .description import Description

# A step's peak, as a multiple of the tensors that forward keeps for backward.
_PEAK = 3


def _needed(description: Description, batch_size: int) -> tuple[int, int]:
    """Bytes for the weights with their gradients and Adam's moments, and for the activations."""
    model = description.outline()
    weights, kept = sum(x.nbytes for x in model.parameters()), {}

    def keep(x: Tensor) -> Tensor:
        if x.grad_fn is not None and x.shape[:1] == (batch_size,):
            kept[id(x)] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        model(torch.empty(batch_size, *model.image_shape, device="meta"))
    return 4 * weights, _PEAK * sum(x.nbytes for x in kept.values())


def check_size(description: Description, batch_size: int, device: torch.device) -> None:
    images = f"the images of {description.recipe.data}"
    try:
        weights, activations = _needed(description, batch_size)
    except ValueError as error:
        raise UserError(f"{images} are too small: {error}") from None
    available = (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else memory_limit()
    )
    if weights + activations > available:
        advice = "--image-size" if weights > available / 2 else "--batch-size or --image-size"
        raise UserError(
            f"{images} are too large: a model for {description.config['image_shape']} needs about"
            f" {(weights + activations) / 1e9:,.0f} GB at batch {batch_size}, and {device} has"
            f" {available / 1e9:,.0f} GB; give a smaller {advice}"
        )
