"""Every backend, and every swap in docs/moving-over.md, reproduces public implementations."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from harness import ROOT

from capsroute import dynamic_routing

FILES = sorted((ROOT / "tests/recorded").glob("*.npz"))
INPUTS = ("u_hat", "bias", "logits", "mask", "grad_v")
PAGE = (ROOT / "docs" / "moving-over.md").read_text(encoding="utf-8")
SWAPS = re.findall(r"^\| ([\w-]+).* \| (.*) \| `(dynamic_routing.*)` \|$", PAGE, re.MULTILINE)


def load(file):
    with np.load(file) as recording:
        arrays = {name: torch.from_numpy(x) for name, x in recording.items() if x.ndim}
        return arrays, json.loads(str(recording["options"])), float(recording["tolerance"])


def assert_near(result, recorded, tolerance):
    assert result.shape == recorded.shape
    assert (result.double() - recorded).norm() <= tolerance * recorded.norm()


def test_the_recordings_and_swaps_are_found():
    assert (len(FILES), len(SWAPS)) == (11, 12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_recorded_results(kernel, file, dtype):
    arrays, options, tolerance = load(file)
    if dtype == torch.float32:
        tolerance = max(tolerance, 1e-5)
    inputs = {name: arrays.pop(name) for name in INPUTS if name in arrays}

    results = kernel.run(
        {n: x if n == "mask" else x.to(dtype) for n, x in inputs.items()}, **options
    )

    for name, recorded in arrays.items():
        assert_near(results["c" if name == "couplings" else name], recorded, tolerance)


def arrange(x, ours, theirs):
    """`x`, whose axes are `ours`, as a list of axes like ["J", "B", "I", "1", "D"] has it."""
    kept = [axis for axis in theirs if axis != "1"]
    x = x[tuple(slice(None) if axis in kept else 0 for axis in ours)]
    x = torch.einsum(f"{''.join(axis for axis in ours if axis in kept)}->{''.join(kept)}", x)
    return x.contiguous()[tuple(None if axis == "1" else slice(None) for axis in theirs)]


@pytest.mark.parametrize(("author", "tensors", "swap"), SWAPS, ids=[row[0] for row in SWAPS])
def test_documented_swap(author, tensors, swap):
    (file,) = (f for f in FILES if f.name.startswith(author.replace("labml", "gram-ai")))
    arrays, options, tolerance = load(file)
    B, I, J, _ = arrays["u_hat"].shape
    arrays.setdefault("mask", torch.ones(B, I))
    names = {"r": options["r"], "n_iterations": 3, "leaky": False, "k_max": J}
    names["b0"] = arrays.get("logits")

    (name, axes), *others = re.findall(r"`(\w+) \[(.*?)\]`", tensors)
    votes = names[name] = arrange(arrays["u_hat"], "BIJD", axes.split(", ")).requires_grad_()
    grad = arrays["grad_u_hat"] if "J" in axes else arrays["grad_u_hat"].sum(2, keepdim=True)
    grad = arrange(grad, "BIJD", axes.split(", "))
    for name, axes in others:
        ours = "".join(filter(str.isalpha, axes))
        role = {"JD": "bias", "IJ": "logits", "BI": "mask"}[ours]
        names[name] = arrange(arrays[role], ours, axes.split(", "))

    routed = eval(swap, {"dynamic_routing": partial(dynamic_routing, backend="native")}, names)

    v = routed[0] if options.get("return_couplings") else routed
    v.backward(arrays["grad_v"])
    assert_near(v, arrays["v"], tolerance)
    assert_near(votes.grad, grad, tolerance)
