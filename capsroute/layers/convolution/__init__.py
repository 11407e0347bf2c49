"""CapsNet's two convolutions, computed faster. Routing knows nothing of them."""

from .layer import Convolution, in_fastest_layout

__all__ = ["Convolution", "in_fastest_layout"]
