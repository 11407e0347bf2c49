"""`capsule_linear`, on the CPU's kernels and on the batched products that feed a routing kernel."""

import contextlib
import itertools
import math
import re
from dataclasses import replace

import emulator
import pytest
import torch
from conftest import GPU, INSTRUCTION_SETS
from harness import assert_same_bits, linux_only, operators_run, run_script
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from capsroute import capsule_linear, check, dynamic_routing
from capsroute.check import OPTIONS, Case
from capsroute.ops import methods, microbatches, votes
from capsroute.ops.backend import BACKENDS, COMPOSITES, OPERATORS
from capsroute.ops.options import Options

B, I, J, D = SHAPE = (5, 11, 4, 6)
E = 3
SMALL = Case(SHAPE, E=E, options=OPTIONS)
DOUBLE = Case((2, 3, 2, 3), E=2, dtype=torch.float64, options=("bias", "logits", "couplings"))
ONCE_EACH_WAY = {"linear": 1, "linear_backward": 1}
both_weights = pytest.mark.parametrize("layout", ["contiguous", "shared"], ids=["own", "shared"])
both_halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(
    params=[
        *INSTRUCTION_SETS,
        "whole",
        "microbatches",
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
    if name in ("whole", "microbatches"):
        without_layer_kernel(monkeypatch)
    switch = emulator.active if "emulated" in name else INSTRUCTION_SETS.get(name)
    with (switch or contextlib.nullcontext)(), methods.forced(name.split()[-1]):
        yield "cuda" if name.startswith("cuda") else "cpu"


def without_layer_kernel(monkeypatch):
    backend = BACKENDS["cpu"]
    monkeypatch.setattr(backend, "fuses_layer", False)
    monkeypatch.setattr(backend, "operators", backend.operators | COMPOSITES)


@pytest.fixture(params=["cpu", GPU])
def operators(request, monkeypatch):
    """Each device, with the layer going through its operators however few the votes."""
    monkeypatch.setattr(microbatches, "MOST_BYTES", 1)
    return request.param


def verify(case, device="cpu"):
    shares = check.errors(case, device)
    assert max(shares.values()) <= 1, shares


def run(case, device="cpu", **changed):
    return check.run(case.tensors(device) | changed, backend="native", **case.keywords())


class Layer(torch.nn.Module):
    def __init__(self, case, backend="native"):
        super().__init__()
        self.keywords = {**case.keywords(), "backend": backend}

    def forward(self, x, weight, bias=None, logits=None, mask=None):
        return capsule_linear(x, weight, bias=bias, logits=logits, mask=mask, **self.keywords)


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


@both_weights
def test_it_routes_the_votes_of_the_einsum(path, layout):
    case = replace(SMALL, dtype=torch.float64, layout=layout)

    def by_definition(x, weight, bias, logits, mask):
        u_hat = (weight * x.nan_to_num()[:, :, None, None]).sum(-1)
        return dynamic_routing(u_hat, bias=bias, logits=logits, mask=mask, **case.keywords())

    assert_is_the_layer(by_definition, case, path)
    assert_is_the_layer(Layer(case), case, path)


@both_weights
@pytest.mark.parametrize("options", [(), *((option,) for option in OPTIONS)], ids=str)
def test_each_option(path, layout, options):
    verify(replace(SMALL, layout=layout, options=options, r=2 + len(options)), path)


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
        pytest.param((37, 300, 10, 16, 8), id="several microbatches"),
        pytest.param((35, 200, 7, 10, 11), id="several ragged microbatches"),
    ],
    ids=str,
)
def test_kernels_at_other_sizes(layout, instruction_set, sizes):
    options = ("bias", "logits", "mask", "couplings")
    with INSTRUCTION_SETS[instruction_set]():
        verify(Case(sizes[:4], E=sizes[4], layout=layout, options=options))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "options", [(), OPTIONS, *((option,) for option in OPTIONS), ("detach", "bias")], ids=str
)
@pytest.mark.parametrize(
    "sizes", [(5, 150, 3, 16, 32), (3, 170, 4, 21, 19), (2, 130, 2, 40, 8)], ids=str
)
def test_a_shared_weight_with_many_inputs(instruction_set, options, sizes):
    """These take the kernel that forms no votes."""
    case = Case(sizes[:4], E=sizes[4], layout="shared", options=options, scale=0.2)
    with INSTRUCTION_SETS[instruction_set]():
        for changes in ({}, {"r": 1}, {"r": 4, "dtype": torch.float64}):
            verify(replace(case, **changes))


@pytest.mark.parametrize("wanted", range(4), ids=["x", "weight", "bias", "logits"])
def test_one_gradient_alone_without_votes(wanted):
    case = Case(
        (3, 150, 3, 16),
        E=32,
        layout="shared",
        options=("bias", "logits", "mask", "couplings"),
        scale=0.2,
    )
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


@pytest.mark.parametrize("wanted", range(4), ids=["x", "weight", "bias", "logits"])
def test_one_gradient_alone(path, wanted):
    given = [x.requires_grad_(k == wanted) for k, x in enumerate(arguments(SMALL, path))]
    layers = Layer(SMALL), Layer(SMALL, "reference")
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


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"x": torch.ones(B, I, E, 1)}, "x must"),
        ({"x": torch.ones(B, 1, E)}, "weight must"),
        ({"x": torch.ones(B, I, E).long()}, "x must"),
        ({"x": [1.0]}, "x must"),
        ({"weight": torch.ones(I, J, E, D)}, "weight must"),
        ({"weight": torch.ones(1, I, J, D, E)}, "weight must"),
        ({"weight": torch.ones(I, J, D, E).double()}, "weight must"),
        ({"weight": torch.ones(I, J, D, E, device="meta")}, "weight is on"),
        ({"mask": torch.ones(B, 1, dtype=torch.bool)}, "mask must"),
        ({"mask": torch.ones(B, I)}, "mask must"),
        ({"bias": torch.ones(J, E)}, "bias must"),
        ({"r": 0}, "r must"),
        ({"outputs": J}, "outputs is for a weight"),
        ({"backend": "fast"}, "backend must"),
    ],
)
def test_a_bad_argument_is_named(changed, named):
    with pytest.raises((TypeError, ValueError), match=named):
        capsule_linear(**{"x": torch.ones(B, I, E), "weight": torch.ones(I, J, D, E), **changed})


def operator_arguments(device="cpu"):
    """Valid arguments of the two operators, by name and in order."""
    given = SMALL.tensors(device)
    x, weight, bias, logits, mask = map(given.get, ("x", "weight", "bias", "logits", "mask"))
    options = Options(3, None, True, True, True, True, bias, logits, mask)
    both = dict(**options._asdict(), x=x.nan_to_num(), weight=weight)
    sums = OPERATORS["linear"](*both.values(), True)[2]
    upstream = dict(kept=sums, grad_v=given["grad_v"], grad_c=given["grad_c"])
    wanted = {f"want_{name}": True for name in ("x", "weight", "bias", "logits")}
    return both | {"keep": True}, both | upstream | wanted


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[1:],
        lambda x: x[..., 1:].contiguous(),
        lambda x: x[None],
        lambda x: x[:0],
        lambda x: x.double(),
        lambda x: x.to("meta"),
    ],
    ids=["short", "narrow", "rank", "empty", "dtype", "device"],
)
@pytest.mark.parametrize("forward", ["linear", "linear_in_microbatches"])
def test_the_operators_refuse_a_bad_tensor(monkeypatch, forward, spoil):
    without_layer_kernel(monkeypatch)
    for operator, good in zip((forward, f"{forward}_backward"), operator_arguments(), strict=True):
        for name in (name for name, x in good.items() if isinstance(x, torch.Tensor)):
            with pytest.raises((RuntimeError, TypeError, ValueError)):
                BACKENDS["cpu"].operators[operator](*(good | {name: spoil(good[name])}).values())


def test_the_kernels_refuse_what_they_would_misread():
    good = operator_arguments()[0]
    x, weight = good["x"], good["weight"]
    for changed, message in [
        ({"x": x[:1].expand(B, I, E)}, "contiguous"),
        ({"weight": weight.mT.contiguous().mT}, "contiguous"),
        ({"x": x.half(), "weight": weight.half()}, "float32"),
        ({"r": 0}, "out of range"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            OPERATORS["linear"](*(good | changed).values())


def test_opcheck(operators):
    forwards = ["linear", "linear_in_microbatches"] if operators == "cuda" else ["linear"]
    passes = zip(("", "_backward"), operator_arguments(operators), strict=True)
    for forward, (ending, given) in itertools.product(forwards, passes):
        operator = OPERATORS[forward + ending]
        assert set(torch.library.opcheck(operator, tuple(given.values())).values()) == {"SUCCESS"}


def test_gradcheck_and_gradgradcheck(operators):
    given = arguments(DOUBLE, operators)
    assert torch.autograd.gradcheck(Layer(DOUBLE), given, check_batched_grad=True)
    assert torch.autograd.gradcheck(Layer(DOUBLE), given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(Layer(DOUBLE), given, fast_mode=True)


def test_per_sample_gradients_of_the_weight(operators):
    def loss(weight, x):
        return capsule_linear(x.view(-1, *x.shape[-2:]), weight, backend="native").cos().sum()

    x, weight, *_ = arguments(DOUBLE, operators)
    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
    assert_close(per_sample.sum(0), torch.autograd.grad(loss(weight, x), weight)[0])


def test_one_compiled_graph_runs_the_operators_at_every_shape(operators):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Layer(SMALL), fullgraph=True, dynamic=True, backend=counter)
    assert_is_the_layer(compiled, SMALL, operators)
    other = replace(SMALL, shape=(7, 13, 2, 9), E=8)
    assert assert_is_the_layer(compiled, other, operators) == ONCE_EACH_WAY
    assert counter.frame_count == 1


def test_inductor_under_autocast(operators):
    layer = torch.autocast(operators, torch.bfloat16)(Layer(SMALL).forward)
    x, weight, *others = arguments(SMALL, operators)
    # Numbers that bfloat16 holds, since compiled code may leave a rounding out.
    x, weight = x.bfloat16().float(), weight.bfloat16().float()
    results = [f(x, weight, *others)[0] for f in (torch.compile(layer, fullgraph=True), layer)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(v.sum(), weight)[0].bfloat16() for v in results))


def test_activation_checkpointing(operators):
    def checkpointed(*given):
        return checkpoint(Layer(SMALL), *given, use_reentrant=False)

    counts = assert_is_the_layer(checkpointed, SMALL, operators)
    assert counts == {**ONCE_EACH_WAY, "linear": 2}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_only_torch(strict):
    batch = {0: torch.export.Dim("batch")}
    axes = (batch, None, None, batch, batch)
    program = torch.export.export(
        Layer(SMALL), arguments(SMALL), dynamic_shapes=axes, strict=strict
    )
    assert assert_is_the_layer(program.module(), replace(SMALL, shape=(7, I, J, D))) == {}


@pytest.mark.parametrize("most_bytes", [1, microbatches.MOST_BYTES])
def test_meta_tensors_give_shapes_and_dtypes(monkeypatch, most_bytes):
    monkeypatch.setattr(microbatches, "MOST_BYTES", most_bytes)
    case = replace(SMALL, dtype=torch.bfloat16)
    meta = run(case, "meta")
    for name, y in run(case).items():
        assert (meta[name].is_meta, meta[name].shape, meta[name].dtype) == (True, y.shape, y.dtype)
