"""`capsule_linear`, on the CPU's kernels and on the batched products that feed a routing kernel."""

import contextlib
import math
from dataclasses import replace

import emulator
import pytest
import torch
from conftest import GPU, INSTRUCTION_SETS
from harness import assert_same_bits, linux_only, run_script
from layer_harness import (
    RULED,
    SMALL,
    D,
    I,
    J,
    Layer,
    arguments,
    assert_is_the_layer,
    run,
    verify,
    without_layer_kernel,
)
from torch.testing import assert_close

from capsroute import capsule_linear, check, dynamic_routing
from capsroute.check import BASE_OPTIONS, OPTIONS, RULES, Case
from capsroute.ops import methods, microbatches, votes
from capsroute.ops.backend import BACKENDS

both_weights = pytest.mark.parametrize("layout", ["contiguous", "shared"], ids=["own", "shared"])
# The rules that need no votes.
BUT_COSINE = tuple(rule for rule in RULES if rule != "cosine")
TENSORS = ("bias", "logits", "mask", "couplings")
# Places in `arguments`, where the fifth is the mask.
each_gradient = pytest.mark.parametrize(
    ("wanted", "rules"),
    [*((k, ()) for k in range(4)), *((k, ("query", "replace")) for k in (0, 1, 2, 3, 5))],
    ids=str,
)
both_halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(
    params=[
        *INSTRUCTION_SETS,
        "whole",
        "microbatches",
        "steps",
        "emulated steps",
        "emulated microbatches",
        "emulated kernel",
        GPU,
        pytest.param("cuda kernel", marks=pytest.mark.gpu),
        pytest.param("cuda microbatches", marks=pytest.mark.gpu),
    ]
)
def path(request, monkeypatch):
    """Each way that the layer can run, as its device. Microbatches hold two samples of SHAPE."""
    name = request.param
    if name.endswith("microbatches"):
        monkeypatch.setattr(microbatches, "MOST_BYTES", 2 * I * J * D * 4)
    if name in ("whole", "microbatches", "steps"):
        without_layer_kernel(monkeypatch, by_steps=name == "steps")
    method = name.split()[-1].replace("microbatches", "products")
    switch = emulator.active if "emulated" in name else INSTRUCTION_SETS.get(name)
    with (switch or contextlib.nullcontext)(), methods.forced(method):
        yield "cuda" if name.startswith("cuda") else "cpu"


@both_weights
@pytest.mark.parametrize("case", [SMALL, RULED], ids=["plain", "rules"])
def test_it_routes_the_votes_of_the_einsum(path, layout, case):
    case = replace(case, dtype=torch.float64, layout=layout)

    def by_definition(x, weight, bias, logits, mask, query=None):
        u_hat = (weight * x.nan_to_num()[:, :, None, None]).sum(-1)
        return dynamic_routing(
            u_hat, bias=bias, logits=logits, mask=mask, query=query, **case.keywords()
        )

    assert_is_the_layer(by_definition, case, path)
    assert_is_the_layer(Layer(case), case, path)


@both_weights
@pytest.mark.parametrize("options", [(), *((option,) for option in OPTIONS)], ids=str)
def test_each_option(path, layout, options):
    verify(replace(SMALL, layout=layout, options=options, r=2 + len(options)), path)


@both_weights
@pytest.mark.parametrize("options", [(), TENSORS, BASE_OPTIONS], ids=["bare", "tensors", "all"])
@pytest.mark.parametrize("rules", [BUT_COSINE, RULES, ("query", "scaled")], ids=str)
def test_rules_combine(path, layout, options, rules):
    for r in (1, 3):
        verify(replace(SMALL, layout=layout, options=(*options, *rules), r=r), path)


@both_weights
@both_halves
def test_half_types_whose_votes_are_exact(path, layout, dtype):
    # Batched products round the votes. Small whole numbers keep them exact, on every path.
    case = replace(SMALL, layout=layout, dtype=dtype)
    tensors = case.tensors()
    tensors.update({name: (4 * tensors[name]).round() / 4 for name in ("x", "weight")})
    results = run(case, path, **{name: x.to(path) for name, x in tensors.items()})
    assert all(y.dtype == tensors.get(n[5:], tensors["x"]).dtype for n, y in results.items())
    expected = check.Expected(tensors, **case.keywords())
    assert max(expected.shares(results, each_row=False).values()) <= 1
    if not BACKENDS[path].fuses_layer:
        # The votes' gradient is rounded before it is summed, so a short row keeps a longer's error.
        del results["grad_x"], results["grad_weight"]
    assert max(expected.shares(results).values()) <= 1


@both_weights
@both_halves
def test_half_types_whose_votes_round_lose_no_more_than_plain_pytorch(path, layout, dtype):
    case = Case((6, 40, 5, 8), E=8, layout=layout, dtype=dtype, options=("bias", "couplings"))
    tensors = case.tensors()
    x, weight = tensors["x"], tensors["weight"]
    assert (votes.form(x, weight) != votes.form(x.float(), weight.float())).float().mean() > 0.9
    exact = check.Expected(tensors, **case.keywords()).exact
    plain = check.run(tensors, backend="reference", **case.keywords())
    for name, y in run(case, path).items():
        ours, theirs = ((z.cpu().double() - exact[name]).norm(dim=-1) for z in (y, plain[name]))
        assert ours.norm() <= 2 * theirs.norm(), name
        assert ours.max() <= 2 * theirs.max(), name


@both_weights
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1),
        (1, 70, 3, 16, 8),
        (40, 9, 2, 8, 4),
        (3, 5, 7, 5, 19),
        (35, 3, 1, 33, 16),
        pytest.param((37, 300, 10, 16, 8), id="threads share a group"),
        pytest.param((35, 200, 7, 10, 11), id="ragged in every size"),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [TENSORS, (*TENSORS, *RULES)], ids=["plain", "rules"])
def test_kernels_at_other_sizes(layout, instruction_set, sizes, options):
    with INSTRUCTION_SETS[instruction_set]():
        verify(Case(sizes[:4], E=sizes[4], layout=layout, options=options))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "options",
    [
        (),
        *((option,) for option in OPTIONS),
        BASE_OPTIONS,
        (*BASE_OPTIONS, *BUT_COSINE),
        (*TENSORS, *BUT_COSINE),
        ("detach", "bias"),
        ("detach", "query"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "sizes",
    [(5, 150, 3, 16, 32), (3, 170, 4, 21, 19), (2, 130, 2, 40, 8), (2, 53, 13, 24, 115)],
    ids=str,
)
def test_a_shared_weight_with_many_inputs(instruction_set, options, sizes):
    """These take the kernel that forms no votes, unless the agreement is the cosine."""
    case = Case(sizes[:4], E=sizes[4], layout="shared", options=options, scale=0.2)
    with INSTRUCTION_SETS[instruction_set]():
        for changes in ({}, {"r": 1}, {"r": 4, "dtype": torch.float64}):
            verify(replace(case, **changes))


@each_gradient
def test_one_gradient_alone_without_votes(wanted, rules):
    case = Case((3, 150, 3, 16), E=32, layout="shared", options=(*TENSORS, *rules), scale=0.2)
    given = [x.requires_grad_(k == wanted) for k, x in enumerate(arguments(case))]
    layers = Layer(case), Layer(case, "reference")
    assert_close(*(torch.autograd.grad(f(*given)[0].cos().sum(), given[wanted]) for f in layers))


@both_weights
def test_outputs_that_share_their_votes_and_an_integer_mask(path, layout):
    x, weight, bias, logits, mask = arguments(replace(SMALL, layout=layout), path)
    found = []
    for shared, keywords in (
        (weight[:, :1], dict(outputs=J, mask=7 * mask.int(), backend="native")),
        (weight[:, :1].expand_as(weight), dict(mask=mask, backend="reference")),
    ):
        v = capsule_linear(x, shared, bias=bias, logits=logits, **keywords)
        found.append((v, torch.autograd.grad(v.cos().sum(), (x, weight, bias, logits))))
    assert_close(*found)


@pytest.mark.parametrize("axis", range(5))
def test_an_empty_axis(device, axis):
    B, I, J, D, E = (0 if k == axis else 2 for k in range(5))
    x, weight = (torch.ones(s, device=device).requires_grad_() for s in [(B, I, E), (I, J, D, E)])
    v = capsule_linear(x, weight, backend="native")
    grads = torch.autograd.grad(v.sum(), (x, weight))
    assert_close((v, *grads), (x.new_zeros(B, J, D), 0 * x, 0 * weight))


def test_strided_factors(path):
    tensors = SMALL.tensors(path)
    strided = {name: tensors[name].mT.contiguous().mT for name in ("x", "weight")}
    assert_close(run(SMALL, path, **strided), run(SMALL, path))


@both_weights
@each_gradient
def test_one_gradient_alone(path, layout, wanted, rules):
    case = replace(SMALL, layout=layout, options=(*BASE_OPTIONS, *rules))
    given = [x.requires_grad_(k == wanted) for k, x in enumerate(arguments(case, path))]
    layers = Layer(case), Layer(case, "reference")
    assert_close(*(torch.autograd.grad(f(*given)[0].cos().sum(), given[wanted]) for f in layers))


@both_weights
def test_nan_padding_reaches_no_gradient(path, layout):
    case = replace(SMALL, layout=layout)
    x = case.tensors(path)["x"]
    results = run(case, path)
    assert_same_bits(results, run(case, path, x=x.nan_to_num(7.0)))
    assert results["grad_x"][x.isnan()].eq(0).all()
    assert x.isnan().any()


@both_weights
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_sample_spoils_no_other(layout, poison):
    case = Case((70, 200, 7, 5), E=11, layout=layout)
    x = case.tensors()["x"]
    x[0, 3, -1] = poison
    clean, spoiled = run(case), run(case, x=x)
    assert spoiled["v"][0].isnan().all()
    for name in ("v", "grad_x"):
        assert torch.equal(spoiled[name][1:], clean[name][1:])


@both_weights
def test_gradients_repeat_their_bits_on_any_threads(set_threads, layout):
    case = Case((37, 300, 10, 16), E=8, layout=layout, options=("mask",))
    for threads in (1, 3):
        set_threads(threads)
        verify(case)
        assert_same_bits(run(case), run(case))


@linux_only
def test_the_votes_are_never_all_in_memory():
    # The votes would be 1,049 MB, and x and its gradient are 16 MB each.
    (grown,) = run_script("""
import resource
torch.set_num_threads(2)
x = torch.rand(512, 1000, 8, requires_grad=True)
weight = torch.rand(1000, 32, 16, 8, requires_grad=True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
capsroute.capsule_linear(x, weight, backend="native").sum().backward()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
""")
    assert int(grown) < 120e6


@both_weights
@pytest.mark.parametrize(("fitting", "sizes"), [(5, [5]), (2, [1, 2, 2]), (0, [1] * 5)])
def test_batched_products_reach_routing_uncopied(fused, monkeypatch, layout, fitting, sizes):
    without_layer_kernel(monkeypatch)
    monkeypatch.setattr(microbatches, "MOST_BYTES", fitting * I * J * D * 4)
    formed, form = [], votes.form
    monkeypatch.setattr(votes, "form", lambda *xs: formed.append(form(*xs)) or formed[-1])
    run(replace(SMALL, layout=layout), fused.device)
    # One microbatch is kept for backward; several are formed again.
    assert [len(u_hat) for u_hat in formed] == (sizes if len(sizes) == 1 else 2 * sizes)
    addresses = [u_hat.data_ptr() for u_hat in (2 * formed)[: 2 * len(sizes)]]
    assert [address for _, address in fused.launches] == addresses


def test_the_mnist_layer_is_one_microbatch():
    assert microbatches.fit_in_one(torch.ones(1), (128, 1152, 10, 16))


@both_halves
@pytest.mark.parametrize("given", [torch.float32, torch.float64], ids=str)
def test_dtypes_follow_the_einsum_under_autocast(path, dtype, given):
    case = replace(SMALL, dtype=given)
    x, weight, *others = arguments(case, path)
    with torch.autocast(path, dtype):
        expected = torch.einsum("ijde,bie->bijd", weight, x).dtype
        v, c = Layer(case)(x, weight, *others)
    assert_same_bits((v, c), Layer(case)(x.to(expected), weight.to(expected), *others))
    assert v.dtype == c.dtype == expected
    assert torch.autograd.grad(v.sum(), weight)[0].dtype == given
