"""CapsNet's layers and loss in plain PyTorch, on the parameters of ours."""

from typing import Any

import torch
from torch import Tensor, nn

from capsroute import CapsuleLinear, PrimaryCaps
from capsroute.bench import baselines
from capsroute.bench.workloads import Router
from capsroute.layers.convolution import fourier
from capsroute.models.capsule_classifier import RECONSTRUCTION_WEIGHT, CapsNetOutput
from capsroute.ops.votes import form


def conv2d(layer: Any) -> nn.Conv2d:
    plain = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride)
    plain.weight, plain.bias = layer.weight, layer.bias
    return plain


class Spectral(nn.Module):
    """The algebra of our primary convolution, for maps of 20×20: each transform is one product."""

    PERIODS = (10, 10)

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        device = self.weight.device
        self.three = device.type == "cpu"
        scheme = fourier.THREE_PRODUCTS if self.three else fourier.FOUR_PRODUCTS
        for role, side in (("image", 10), ("kernel", 5), ("output", 6)):
            down, across = fourier.tables(scheme, role, self.PERIODS, (side, side), device)
            pairs = down.view(5, 2, side).repeat_interleave(-(-len(across) // 5), 0)[: len(across)]
            setattr(self, role, (pairs.mT @ across.view(-1, 2, side)).flatten(1))

    @staticmethod
    def _spectra(table: Tensor, maps: Tensor) -> Tensor:
        """[frequencies, M, phases·C] for maps [M, C, side, side] with even sides."""
        M, C, side, _ = maps.shape
        phases = maps.reshape(M, C, side // 2, 2, side // 2, 2).permute(2, 4, 0, 3, 5, 1)
        return (table @ phases.reshape(table.shape[1], -1)).view(len(table), M, 4 * C)

    def forward(self, x: Tensor) -> Tensor:
        B, N = len(x), len(self.weight)
        images = self._spectra(self.image, x)
        filters = self._spectra(self.kernel, nn.functional.pad(self.weight, (0, 1, 0, 1)))
        if self.three:
            sums = images @ filters.mT
        else:
            sums = images.view(50, 2 * B, -1) @ filters.view(50, 2 * N, -1).mT
            sums = sums.view(100, B, 2, N).transpose(1, 2)
        y = self.output.T @ sums.reshape(-1, B * N)
        return (y.view(6, 6, B, N) + self.bias).permute(2, 3, 0, 1)


class Primary(nn.Module):
    def __init__(self, layer: PrimaryCaps, spectral: bool) -> None:
        super().__init__()
        self.conv = (Spectral if spectral else conv2d)(layer.conv)
        self.shape = layer.types, layer.dim

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features).flatten(2).unflatten(1, self.shape)
        return baselines.squash(maps.mT.flatten(1, 2))


class Capsules(nn.Module):
    def __init__(self, layer: CapsuleLinear, route: Router) -> None:
        super().__init__()
        self.weight, self.route = layer.weight, route

    def forward(self, x: Tensor) -> Any:
        return self.route(form(x, self.weight))


def loss(output: CapsNetOutput, images: Tensor, labels: Tensor) -> Tensor:
    lengths = output.lengths
    present = labels[:, None] == torch.arange(lengths.shape[1], device=labels.device)
    margins = torch.where(
        present, (0.9 - lengths).relu().square(), 0.5 * (lengths - 0.1).relu().square()
    )
    squared_error = (output.reconstruction - images).square().sum()
    return (margins.sum() + RECONSTRUCTION_WEIGHT * squared_error) / len(images)
