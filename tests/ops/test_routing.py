"""Every backend against the float64 reference, over shapes, strides, dtypes and options."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from capsroute import check
from capsroute.check import BASE_OPTIONS, LAYOUTS, OPTIONS, Case

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
HALVES = DTYPES[2:]
SHAPE = (2, 19, 5, 8)
OPTION_SETS = {"plain": (), "options": BASE_OPTIONS, "rules": OPTIONS}
each_option_set = pytest.mark.parametrize("options", OPTION_SETS.values(), ids=OPTION_SETS)


@st.composite
def cases(draw, elements):
    """Cases of at most about `elements` votes, with sizes on both sides of the vector widths."""
    D = draw(st.sampled_from([4, 8, 16, 32, 64]) | st.integers(1, 70))
    J = draw(st.integers(1, 12) | st.integers(1, 70))
    B = draw(st.integers(1, 5))
    I = draw(st.integers(1, max(2, min(300, elements // (B * J * D)))))
    offered = draw(st.sampled_from([BASE_OPTIONS, OPTIONS]))
    return Case(
        (B, I, J, D),
        r=draw(st.integers(1, 5)),
        dtype=draw(st.sampled_from(DTYPES)),
        scale=draw(st.sampled_from([1, 0.3, 0.03, 1e-3])),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        options=tuple(option for option in offered if draw(st.booleans())),
        seed=draw(st.integers(0, 999)),
    )


def test_random_cases(kernel):
    @settings(max_examples=400)
    @given(cases(30_000 if kernel.name == "emulated" else 100_000))
    def verify(case):
        kernel.verify_case(case)

    verify()


@pytest.mark.parametrize("seed", range(4))
def test_the_cosine_of_votes_on_a_line_passes_no_gradient(kernel, seed):
    options = ("inputs", "couplings", "cosine")
    kernel.verify_case(Case((1, 2, 1, 1), r=2, scale=0.3, options=options, seed=seed))


def test_random_strides_of_every_tensor(kernel):
    @settings(max_examples=100)
    @given(cases(2_000), st.randoms(use_true_random=True))
    def verify(case, random):
        tensors = {}
        for name, x in case.tensors().items():
            # Any strides at all, overlapping ones too, over a storage of values like x's own.
            strides = [random.choice([0, 1, 1, 2, 7, 16, 48, 331]) for _ in x.shape]
            if name == "u_hat" and random.random() < 0.8:
                strides[3] = 1
            offset = random.randrange(4)
            span = offset + 1 + sum((n - 1) * s for n, s in zip(x.shape, strides, strict=True))
            values = x.nan_to_num(case.scale, neginf=-math.inf).flatten()
            storage = values.repeat(span // len(values) + 1).to(kernel.device)
            tensors[name] = storage.as_strided(x.shape, strides, offset)
            note(f"{name}: strides {strides}, offset {offset}")
        kernel.verify(tensors, **case.keywords())

    verify()


@pytest.mark.parametrize("axis", [(), ("inputs",)], ids=["outputs", "inputs"])
def test_every_combination_of_options(fused, axis):
    others = [option for option in BASE_OPTIONS if option != "inputs"]
    for chosen in itertools.product([False, True], repeat=len(others)):
        options = (*axis, *itertools.compress(others, chosen))
        fused.verify_case(Case((2, 11, 3, 4), scale=1, options=options))


@each_option_set
def test_many_iterations(fused, options):
    fused.verify_case(Case(SHAPE, r=40, scale=0.1, options=options))


@each_option_set
@pytest.mark.parametrize("shape", [(1, 3, 1024, 16), (1, 3, 2, 8192), (1, 3, 16384, 1)], ids=str)
def test_wide_rows(fused, shape, options):
    fused.verify_case(Case(shape, options=options))


@pytest.mark.parametrize(
    "options", [*OPTION_SETS.values(), ("bias", "mask", "detach"), ("cosine",)], ids=str
)
@pytest.mark.parametrize(
    "shape",
    [(1, 1152, 10, 16), (9, 1152, 10, 16), (1, 256, 64, 64), (130, 50, 4, 64), (70_000, 3, 2, 4)],
    ids=str,
)
def test_sizes_that_spread_over_the_device(device, shape, options):
    shares = check.errors(Case(shape, scale=0.2, options=options), device)
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("axis", ["outputs", "inputs"])
def test_a_long_column_of_like_votes_keeps_its_accuracy(device, axis):
    tensors = Case((1, 300_000, 2, 4), scale=1e-7).tensors(device)
    tensors["u_hat"] += 3e-6
    results = check.run(tensors, softmax_over=axis, backend="native")
    shares = check.Expected(tensors, softmax_over=axis).shares(results)
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("shape", [(), (5,), (19, 1), (19, 5), (2, 1, 5), (1, 19, 5)], ids=str)
def test_logits_broadcast(kernel, shape):
    tensors = Case(SHAPE).tensors()
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    small = kernel.run({**tensors, "logits": logits}, leaky=True)
    full = kernel.verify({**tensors, "logits": logits.expand(SHAPE[:3]).clone()}, leaky=True)
    full["grad_logits"] = full["grad_logits"].sum_to_size(shape)
    torch.testing.assert_close(small, full)


@pytest.mark.parametrize("axis", ["outputs", "inputs"])
@pytest.mark.parametrize("low", [-1e4, -(2.0**32), torch.finfo(torch.float32).min])
def test_a_very_low_logit_closes_its_route(kernel, axis, low):
    tensors = Case(SHAPE, options=("couplings",)).tensors()
    tensors["logits"] = torch.zeros(SHAPE[:3])
    tensors["logits"][:, ::2, 1:3] = low
    results = kernel.verify(tensors, softmax_over=axis, return_couplings=True)
    assert results["c"][:, ::2, 1:3].max() <= torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_bias_and_logits_may_have_the_dtype_of_half_votes(kernel, dtype):
    case = Case(SHAPE, dtype=dtype, options=("bias", "logits", "couplings"))
    kernel.verify({name: x.to(dtype) for name, x in case.tensors().items()}, **case.keywords())


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("wanted", ["u_hat", "bias", "logits"])
def test_one_gradient_alone(kernel, wanted, detach):
    tensors = Case(SHAPE, options=("bias", "logits")).tensors(kernel.device)
    expected = check.Expected(tensors, detach=detach)
    grad_v = tensors.pop("grad_v")
    tensors[wanted].requires_grad_()
    kernel.route(**tensors, detach=detach).backward(grad_v)
    assert max(expected.shares({f"grad_{wanted}": tensors[wanted].grad}).values()) <= 1


@pytest.mark.parametrize("unused", ["grad_v", "grad_c"])
@pytest.mark.parametrize("options", [(), ("detach",), ("inputs", "bias", "logits")], ids=str)
@pytest.mark.parametrize("r", [1, 3])
def test_a_loss_of_one_result_alone(kernel, unused, options, r):
    case = Case(SHAPE, r=r, options=(*options, "couplings"))
    tensors = case.tensors()
    del tensors[unused]
    kernel.verify(tensors, **case.keywords())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inference_gives_the_same_contiguous_results(kernel, layout):
    case = Case(SHAPE, layout=layout, options=OPTIONS)
    tensors = case.tensors(kernel.device)
    trained = kernel.verify(tensors, **case.keywords())
    del tensors["grad_v"], tensors["grad_c"]
    v, c = kernel.route(**tensors, **case.keywords())
    assert v.is_contiguous()
    assert c.is_contiguous()
    assert torch.equal(v.cpu(), trained["v"])
    assert torch.equal(c.cpu(), trained["c"])


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in ("BIDJ", "IJDB")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_votes_are_not_copied(fused, layout, dtype):
    case = Case(SHAPE, dtype=dtype, layout=layout)
    tensors = case.tensors(fused.device)
    fused.verify(tensors, **case.keywords())
    assert {address for _, address in fused.launches} == {tensors["u_hat"].data_ptr()}


@pytest.mark.parametrize("options", [BASE_OPTIONS, OPTIONS], ids=["options", "rules"])
def test_outputs_equals_expanding_the_votes(kernel, options):
    case = Case(SHAPE, layout="unexpanded", options=options)
    tensors, keywords = case.tensors(kernel.device), case.keywords()
    shared = kernel.verify(tensors, **keywords)
    del keywords["outputs"]
    expanded = kernel.run({**tensors, "u_hat": tensors["u_hat"].expand(SHAPE)}, **keywords)
    expanded["grad_u_hat"] = expanded["grad_u_hat"].sum(2, keepdim=True)
    torch.testing.assert_close(shared, expanded)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_gradient_of_shared_votes_is_rounded_once(kernel, dtype):
    case = Case(SHAPE, dtype=dtype, scale=1, layout="unexpanded", options=("logits",))
    halves = case.tensors(kernel.device)
    singles = {name: x.float() for name, x in halves.items()}
    half, single = (kernel.run(x, **case.keywords())["grad_u_hat"] for x in (halves, singles))
    torch.testing.assert_close(half.float(), single, rtol=torch.finfo(dtype).eps, atol=1e-6)


def test_overlapping_windows_are_not_copied(fused):
    tensors = Case((2, 4, 3, 8)).tensors(fused.device)
    tensors["u_hat"] = tensors["u_hat"].as_strided((2, 4, 3, 8), (50, 1, 12, 1))
    fused.verify(tensors)
    assert {address for _, address in fused.launches} == {tensors["u_hat"].data_ptr()}


@pytest.mark.parametrize("layout", ["BJID", "JBID"])
def test_the_gradient_keeps_the_order_of_permuted_votes(fused, layout):
    tensors = Case(SHAPE, layout=layout).tensors(fused.device)
    assert fused.run(tensors)["grad_u_hat"].stride() == tensors["u_hat"].stride()


def test_nothing_that_grows_with_the_inputs_is_saved(fused):
    B, _, J, D = SHAPE
    tensors = Case(SHAPE, options=("bias", "logits", "mask")).tensors(fused.device)
    del tensors["grad_v"]
    tensors["u_hat"].requires_grad_()
    given = {x.data_ptr() for x in tensors.values()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fused.route(**tensors, r=3, return_couplings=True)
    assert [x.shape for x in saved if x.data_ptr() not in given] == [(B, 3, J, D)]


def test_inputs_are_left_unchanged(kernel):
    case = Case(SHAPE, options=OPTIONS)
    tensors = case.tensors(kernel.device)
    kernel.run(tensors, **case.keywords())
    torch.testing.assert_close(tensors, case.tensors(kernel.device), rtol=0, atol=0, equal_nan=True)


@each_option_set
def test_the_same_call_gives_the_same_bits(kernel, options):
    case = Case((2, 150, 10, 8), options=options)
    first = kernel.run(case.tensors(), **case.keywords())
    kernel.run(Case((3, 7, 4, 5), scale=1e20).tensors())
    torch.testing.assert_close(kernel.run(case.tensors(), **case.keywords()), first, rtol=0, atol=0)


def test_calls_from_several_threads(device):
    shapes = [(1, 1152, 10, 16), (8, 200, 10, 16), (64, 20, 4, 64), (3, 50, 33, 7)]
    work = [Case(shape, options=options) for shape in shapes for options in ((), OPTIONS)]
    tensors = {case: case.tensors(device) for case in work}

    def run(case):
        return check.run(tensors[case], backend="native", **case.keywords())

    with ThreadPoolExecutor(1) as pool:
        alone = list(pool.map(run, work))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, work * 5))
    torch.testing.assert_close(together, alone * 5, rtol=0, atol=0)
