"""What the tests of `capsule_linear` share."""

import re

import torch
from harness import operators_run
from torch.testing import assert_close

from capsroute import capsule_linear, check
from capsroute.check import BASE_OPTIONS, OPTIONS, Case
from capsroute.ops import without_votes
from capsroute.ops.backend import BACKENDS, COMPOSITES

B, I, J, D = SHAPE = (5, 11, 4, 6)
E = 3
SMALL = Case(SHAPE, E=E, options=BASE_OPTIONS)
RULED = Case(SHAPE, E=E, options=OPTIONS)


def without_layer_kernel(monkeypatch, by_steps=False):
    """Send the CPU's layer a GPU's way: by batched products, or where it can by single steps."""
    if not by_steps:
        monkeypatch.setattr(without_votes, "is_less_work", lambda *_: False)
    backend = BACKENDS["cpu"]
    monkeypatch.setattr(backend, "fuses_layer", False)
    monkeypatch.setattr(backend, "operators", backend.operators | COMPOSITES)


def verify(case, device="cpu"):
    shares = check.errors(case, device)
    assert max(shares.values()) <= 1, shares


def run(case, device="cpu", **changed):
    return check.run(case.tensors(device) | changed, backend="native", **case.keywords())


class Layer(torch.nn.Module):
    def __init__(self, case, backend="native"):
        super().__init__()
        self.keywords = {**case.keywords(), "backend": backend}

    def forward(self, x, weight, bias=None, logits=None, mask=None, query=None):
        return capsule_linear(
            x, weight, bias=bias, logits=logits, mask=mask, query=query, **self.keywords
        )


def arguments(case, device="cpu"):
    given = [x for name, x in case.tensors(device).items() if not name.startswith("grad_")]
    return tuple(x.requires_grad_(x.is_floating_point()) for x in given)


def assert_is_the_layer(function, case, device="cpu"):
    """Compare both ways with the reference; give the operators that ran, by name."""
    given = arguments(case, device)

    def both_ways(layer):
        v, c = layer(*given)
        leaves = [x for x in given if x.requires_grad]
        return v, c, torch.autograd.grad(v.cos().sum() + c.sin().sum(), leaves)

    with operators_run() as counts:
        results = both_ways(function)
    assert_close(results, both_ways(Layer(case, "reference")))
    short = {re.sub("capsroute::|_in_microbatches", "", name): n for name, n in counts.items()}
    return {name: count for name, count in short.items() if "linear" in name}
