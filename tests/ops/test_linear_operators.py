"""The layer's arguments, its bare operators, and the layer under the rest of PyTorch."""

import itertools
from dataclasses import replace

import pytest
import torch
from conftest import GPU
from layer_harness import (
    RULED,
    SMALL,
    B,
    D,
    E,
    I,
    J,
    Layer,
    arguments,
    assert_is_the_layer,
    run,
    without_layer_kernel,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from capsroute import capsule_linear
from capsroute.check import Case
from capsroute.ops import microbatches
from capsroute.ops.backend import BACKENDS, OPERATORS
from capsroute.ops.options import Options

DOUBLE = Case((2, 3, 2, 3), E=2, dtype=torch.float64, options=("bias", "logits", "couplings"))
ONCE_EACH_WAY = {"linear": 1, "linear_backward": 1}
both_rules = pytest.mark.parametrize("case", [SMALL, RULED], ids=["plain", "rules"])


@pytest.fixture(params=["cpu", GPU])
def operators(request, monkeypatch):
    """Each device, with the layer going through its operators however few the votes."""
    monkeypatch.setattr(microbatches, "MOST_BYTES", 1)
    return request.param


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
        ({"query": torch.ones(B, J, E)}, "query must"),
        ({"agreement": "dot"}, "agreement must"),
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
    # The layer's CUDA kernels take no query.
    given = (RULED if device == "cpu" else SMALL).tensors(device)
    companions = {name: given.get(name) for name in ("bias", "logits", "mask", "query")}
    options = Options(3, None, True, True, True, True, **companions)
    both = dict(**options._asdict(), x=given["x"].nan_to_num(), weight=given["weight"])
    sums = OPERATORS["linear"](*both.values(), True)[2]
    upstream = dict(kept=sums, grad_v=given["grad_v"], grad_c=given["grad_c"])
    wanted = {f"want_{name}": name in given for name in ("x", "weight", "bias", "logits", "query")}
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


@both_rules
def test_one_compiled_graph_runs_the_operators_at_every_shape(operators, case):
    # The counter would see the compiler start again, as it does for any float that must be fixed.
    case = replace(case, options=tuple(option for option in case.options if option != "scaled"))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Layer(case), fullgraph=True, dynamic=True, backend=counter)
    assert_is_the_layer(compiled, case, operators)
    other = replace(case, shape=(7, 13, 2, 9), E=8)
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


@both_rules
@pytest.mark.parametrize("layout", ["contiguous", "shared"])
@pytest.mark.parametrize("most_bytes", [1, microbatches.MOST_BYTES])
def test_meta_tensors_give_shapes_and_dtypes(monkeypatch, most_bytes, layout, case):
    monkeypatch.setattr(microbatches, "MOST_BYTES", most_bytes)
    case = replace(case, dtype=torch.bfloat16, layout=layout)
    meta = run(case, "meta")
    for name, y in run(case).items():
        assert (meta[name].is_meta, meta[name].shape, meta[name].dtype) == (True, y.shape, y.dtype)
