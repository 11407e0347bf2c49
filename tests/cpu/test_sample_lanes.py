"""The form of the CPU kernel in which a lane is a sample, on batches that fill its vectors."""

from dataclasses import replace

import pytest
import torch
from harness import assert_same_bits, operators_run

from capsroute import capsule_linear, check
from capsroute.check import BASE_OPTIONS, LAYOUTS, OPTIONS, Case
from capsroute.ops.backend import CPU
from capsroute.ops.options import Options

# Whole groups and a part of one, for any width of vector. The last tile is short too.
SHAPE = (37, 6, 3, 7)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ALL_BUT_INPUTS = tuple(option for option in OPTIONS if option not in ("inputs", "detach"))
each_option_set = pytest.mark.parametrize(
    "options", [(), BASE_OPTIONS, ALL_BUT_INPUTS], ids=["plain", "options", "rules"]
)


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def lanes(request):
    paths = CPU.paths()
    if request.param not in paths:
        pytest.skip(f"this processor has no {request.param}")
    with paths[request.param](), paths["samples in lanes"]():
        yield


def run(case, tensors=None):
    return check.run(tensors or case.tensors(), backend="native", **case.keywords())


def verify(case):
    shares = check.errors(case)
    assert max(shares.values()) <= 1, (str(case), shares)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_dtype(lanes, layout):
    for dtype, options in zip(
        DTYPES, [ALL_BUT_INPUTS, OPTIONS, ("logits",), BASE_OPTIONS], strict=True
    ):
        verify(Case(SHAPE, dtype=dtype, layout=layout, options=options))


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(lanes, option):
    verify(Case((20, 9, 4, 16), options=(option,), r=4))


@pytest.mark.parametrize("E", [0, 8], ids=["routing", "layer"])
@each_option_set
def test_a_sample_has_the_same_bits_in_any_lane(lanes, E, options):
    case = Case(SHAPE, E=E, options=options)
    tensors = case.tensors()
    # Sums this long are scaled before they are squared, which must not touch their neighbours.
    tensors["x" if E else "u_hat"][3] *= 1e25
    order = torch.randperm(SHAPE[0], generator=torch.Generator().manual_seed(0))
    shuffled = {n: x if n in ("bias", "weight") else x[order] for n, x in tensors.items()}
    results, moved = run(case, tensors), run(case, shuffled)
    for name in results.keys() - {"grad_bias", "grad_weight"}:
        assert_same_bits(moved[name], results[name][order])


@pytest.mark.parametrize("shape", [(16, 300, 6, 16), (200, 20, 6, 16)], ids=["inputs", "groups"])
@each_option_set
def test_threads_change_no_bit(lanes, set_threads, shape, options):
    case, results = Case(shape, options=options), []
    for threads in (1, 3):
        set_threads(threads)
        results.append({name: y for name, y in run(case).items() if name != "grad_bias"})
    assert_same_bits(*results)


def test_votes_past_what_is_kept_are_read_again():
    with CPU.paths()["samples in lanes"]():
        verify(Case((2, 1100, 16, 16), options=("cosine", "mask")))


@pytest.mark.parametrize("E", [3, 4, 8, 16, 24])
@pytest.mark.parametrize("layout", ["contiguous", "shared"])
def test_threads_sum_the_gradient_of_the_weight(lanes, set_threads, layout, E):
    # The cosine keeps a shared weight from the form without votes.
    case = Case((75, 37, 5, 9), E=E, layout=layout, options=("mask", "cosine"))
    set_threads(3)
    verify(case)
    verify(replace(case, shape=(11, 201, 5, 9)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_votes_whose_batch_is_innermost_are_read_in_place(monkeypatch, dtype):
    case = Case(SHAPE, dtype=dtype, layout="IJDB")
    tensors, addresses, route = case.tensors(), [], CPU.operators["route"]
    recording = {"route": lambda *xs: addresses.append(xs[-2].data_ptr()) or route(*xs)}
    monkeypatch.setattr(CPU, "operators", CPU.operators | recording)
    assert run(case, tensors)["grad_u_hat"].stride() == tensors["u_hat"].stride()
    assert addresses == [tensors["u_hat"].data_ptr()]


def test_compiled_code_knows_the_strides_of_their_gradient():
    case = Case(SHAPE, layout="IJDB")
    u_hat, options = case.tensors()["u_hat"], Options()
    v, _, sums = CPU.operators["route"](*options, u_hat, True)
    arguments = (*options, u_hat, sums, v, None, True, False, False, False)
    outcomes = torch.library.opcheck(CPU.operators["route_backward"], arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "options",
    [(), BASE_OPTIONS, ("detach", "query"), tuple(o for o in ALL_BUT_INPUTS if o != "cosine")],
    ids=["plain", "options", "detached", "rules"],
)
@pytest.mark.parametrize(
    "sizes", [(47, 70, 3, 21, 11), (31, 301, 2, 16, 4), (32, 45, 14, 16, 8)], ids=str
)
def test_a_shared_weight_meets_groups_of_samples(lanes, set_threads, sizes, options):
    """These take the form without votes in which a lane is a sample."""
    case = Case(sizes[:4], E=sizes[4], layout="shared", options=options, scale=0.2)
    set_threads(3)
    for changes in ({}, {"r": 1}, {"r": 4, "dtype": torch.float64}):
        verify(replace(case, **changes))


@pytest.mark.parametrize(("B", "operator"), [(1, "route"), (32, "linear")])
def test_few_inputs_with_large_outputs_take_the_kernel_only_in_a_batch(B, operator):
    with operators_run() as counts:
        verify(Case((B, 2, 47, 120), E=8))
    assert counts == {f"capsroute::{operator}": 1, f"capsroute::{operator}_backward": 1}


@pytest.mark.parametrize("layout", ["contiguous", "shared"])
def test_a_few_samples_go_to_torchs_products_and_round_no_vote(layout):
    case = Case(
        (2, 7, 16, 80), E=300, layout=layout, options=("mask", "bias"), dtype=torch.bfloat16
    )
    with operators_run() as counts:
        verify(case)
    assert counts == {"capsroute::route": 1, "capsroute::route_backward": 1}
    tensors = case.tensors()
    with torch.autocast("cpu", torch.bfloat16):
        v = capsule_linear(**{name: x for name, x in tensors.items() if name != "grad_v"})
    assert_same_bits(v, run(case)["v"])
