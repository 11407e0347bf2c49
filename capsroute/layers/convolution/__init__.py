"""CapsNet's two convolutions, computed faster on the CPU. Routing knows nothing of them."""

from .layer import Convolution
from .operation import in_fastest_layout

__all__ = ["Convolution", "in_fastest_layout"]
