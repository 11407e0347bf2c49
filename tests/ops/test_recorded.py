"""Every backend, and every swap in docs/moving-over.md, reproduces public implementations."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT

from capsroute import capsule_conv, capsule_linear, dynamic_routing, spatial_routing, squash

FILES = sorted((ROOT / "tests/recorded").glob("*.npz"))
INPUTS = ("u_hat", "bias", "logits", "mask", "grad_v")
PAGE = (ROOT / "docs" / "moving-over.md").read_text(encoding="utf-8")


def swaps_under(title):
    """The rows of a section's table: the first word, the tensors and the code."""
    section = PAGE.split(f"# {title}\n")[1].split("\n#")[0]
    return re.findall(r"^\| ([\w-]+).* \| (.*) \| `(.*)` \|$", section, re.MULTILINE)


def each_of(swaps):
    return pytest.mark.parametrize(
        ("author", "tensors", "swap"), swaps, ids=[row[0] for row in swaps]
    )


SWAPS, RULE_SWAPS = swaps_under("One-line swaps"), swaps_under("Other rules")
TRANSCRIBED_SWAPS = swaps_under("Swaps that rest on a transcription")
RULE_FILES = {
    "Kaggle": "kaggle-text",
    "Ugenteraan": "deepcaps-classes",
    "apple": "apple-step",
    "VinAIResearch": "ucaps-2d",
    "coder3000": "srcaps-conv",
}


def load(file):
    with np.load(file) as recording:
        arrays = {name: torch.from_numpy(x) for name, x in recording.items() if x.ndim}
        return arrays, json.loads(str(recording["options"])), float(recording["tolerance"])


def assert_near(result, recorded, tolerance):
    assert result.shape == recorded.shape
    assert (result.double() - recorded).norm() <= tolerance * recorded.norm()


def test_the_recordings_and_swaps_are_found():
    assert (len(FILES), len(SWAPS)) == (11, 12)
    assert (len(RULE_SWAPS), len(TRANSCRIBED_SWAPS)) == (len(RULE_FILES), len(TRANSCRIPTIONS))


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


@each_of(SWAPS)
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


def evaluate(swap, kernel, names):
    routers = dynamic_routing, capsule_linear, spatial_routing, capsule_conv
    calls = {f.__name__: partial(f, backend=kernel.backend) for f in routers}
    return eval(swap, {"F": F, "squash": squash, **calls, **names})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_of(RULE_SWAPS)
def test_documented_swap_of_another_rule(kernel, author, tensors, swap, dtype):
    with np.load(ROOT / f"tests/recorded/rules/{RULE_FILES[author]}.npz") as recording:
        arrays = {name: torch.from_numpy(x) for name, x in recording.items() if x.ndim}
        tolerance = float(recording["tolerance"])
    sizes, inputs = dict(zip("BJD", arrays["v"].shape, strict=False)), {}
    for name, axes in re.findall(r"`(\w+) \[(.*?)\]`", tensors):
        inputs[name] = arrays[name].to(kernel.device, dtype).requires_grad_()
        sizes.update(zip(axes.split(", "), arrays[name].shape, strict=True))
    if author == "coder3000":  # Its arrays hold these only as products.
        sizes |= dict(T=3, J=4, D=8)

    v = evaluate(swap, kernel, sizes | inputs)

    v.backward(arrays["grad_v"].to(v))
    assert_near(v.cpu(), arrays["v"], tolerance)
    for name, x in inputs.items():
        assert_near(x.grad.cpu(), arrays[f"grad_{name}"], tolerance)


def keras_loop(u, replaces=False, normalises=False):
    b = torch.zeros_like(u[..., 0])
    for _ in range(3):
        s = (b.softmax(2)[..., None] * u).sum(1)
        length = s.norm(dim=-1, keepdim=True)
        v = s * length / (0.5 + length**2)
        agreement = (u * (s / length if normalises else v)[:, None]).sum(-1)
        b = agreement if replaces else b + agreement
    return v


def easyrec_loop(u, b0, mask):
    b, fixed = b0, u.detach()
    for _ in range(2):
        s = (b.softmax(2) * mask[..., None]).mT @ fixed
        b = 20 * F.normalize(fixed, dim=-1) @ F.normalize(s, dim=-1).mT
    return (b.softmax(2) * mask[..., None]).mT @ u


def segcaps_loop(u, biases):
    b = torch.zeros_like(u[:, :, :, :1])
    for _ in range(3):
        s = (b.softmax(2) * u).sum(1) + biases[..., None, None]
        length = s.norm(dim=2, keepdim=True)
        v = s / length * length**2 / (1 + length**2)
        b = b + (u * v[:, None]).sum(3, keepdim=True)
    return v


TRANSCRIPTIONS = {
    "andyweizhao": keras_loop,
    "Keras": partial(keras_loop, replaces=True),
    "bojone": partial(keras_loop, replaces=True, normalises=True),
    "SegCaps": segcaps_loop,
    "EasyRec": easyrec_loop,
}


@each_of(TRANSCRIBED_SWAPS)
def test_documented_swap_equals_its_transcription(kernel, seeded, author, tensors, swap):
    sizes, inputs = dict(B=2, I=15, J=3, D=6, H=2, W=3), {}
    for name, axes in re.findall(r"`(\w+) \[(.*?)\]`", tensors):
        x = torch.randn([sizes[axis] for axis in axes.split(", ")], dtype=torch.float64)
        inputs[name] = (x > -1 if name == "mask" else x).to(kernel.device)
    u = inputs["u"].requires_grad_()
    results = evaluate(swap, kernel, sizes | inputs), TRANSCRIPTIONS[author](**inputs)
    torch.testing.assert_close(*((v, torch.autograd.grad(v.cos().sum(), u)) for v in results))
