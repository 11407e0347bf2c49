"""The launch plan, for GPUs that need not be here."""

import math

import emulator
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capsroute.bench.workloads import SHAPES

MNIST = (128, 1152, 10, 16)
BYTES = {"float32": 4, "float64": 8, "bfloat16": 2, "float16": 2}
every_gpu = pytest.mark.parametrize("gpu", emulator.GPUS)
both_passes = pytest.mark.parametrize("backward", [False, True])


def plan(gpu, shape, **keywords):
    with emulator.active(limits=emulator.GPUS[gpu]) as module:
        return module.plan(shape, **keywords)


def sizes(largest_log2):
    return st.floats(0, largest_log2).map(lambda exponent: int(2**exponent))


@every_gpu
@settings(max_examples=300)
@given(
    shape=st.tuples(sizes(20), sizes(24), sizes(14), sizes(14)).filter(
        lambda shape: shape[2] * shape[3] <= 2**17
    ),
    dtype=st.sampled_from(list(BYTES)),
    r=sizes(8),
    backward=st.booleans(),
)
def test_every_shape_gets_a_plan_that_the_gpu_can_run(gpu, shape, dtype, r, backward):
    limits, p = emulator.GPUS[gpu], plan(gpu, shape, dtype=dtype, r=r, backward=backward)
    assert p["rows"] * p["blocks"] >= shape[1]
    assert 1 <= p["teams"] <= shape[0]
    assert p["threads"] in range(32, 513, 32)
    assert p["shared_bytes"] <= limits.shared_per_block
    on_an_sm = math.ceil(p["teams"] * p["blocks"] / limits.sms)
    assert on_an_sm * (p["shared_bytes"] + limits.shared_reserved) <= limits.shared_per_sm
    assert on_an_sm * p["threads"] <= 512
    if p["team"] == "cluster":
        assert limits.clusters
        assert p["blocks"] <= 8
    if p["team"] != "block":
        assert p["workspace_bytes"] <= max(math.prod(shape) * BYTES[dtype] / 4, 1e6)


@every_gpu
@both_passes
@pytest.mark.parametrize("shape", SHAPES.values(), ids=str)
def test_the_benchmark_shapes_keep_the_gpu_busy(gpu, shape, backward):
    p = plan(gpu, shape, backward=backward)
    # A block for most SMs, unless that would leave each less than 100 KB of votes.
    wanted = min(0.7 * emulator.GPUS[gpu].sms, math.prod(shape) * 4 / 100_000)
    assert p["teams"] * p["blocks"] >= wanted


@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_mnist_is_read_once_in_forward_where_a_cluster_holds_it(gpu):
    assert plan(gpu, MNIST)["resident"]


@pytest.mark.parametrize(
    ("shape", "backward", "fastest"),
    [
        (MNIST, False, ("cluster", 8, 256)),
        (MNIST, True, ("cluster", 2, 384)),
        ((16, 2048, 100, 16), True, ("grid", 8, 384)),
        ((8, 1024, 64, 64), False, ("grid", 16, 512)),
        ((1024, 50, 4, 64), False, ("block", 1, 160)),
        ((16384, 32, 8, 16), False, ("block", 1, 32)),
    ],
    ids=str,
)
def test_an_h100_gets_the_plan_that_was_fastest_on_one(shape, backward, fastest):
    p = plan("sm_90", shape, backward=backward)
    assert (p["team"], p["blocks"], p["threads"]) == fastest


@pytest.mark.parametrize("gpu", [gpu for gpu in emulator.GPUS if gpu != "sm_75"])
@both_passes
@pytest.mark.parametrize("shape", [(1024, 50, 4, 64), (16384, 32, 8, 16), (4, 20, 4, 16)], ids=str)
def test_a_sample_that_fits_a_block_is_read_once(gpu, shape, backward):
    assert plan(gpu, shape, backward=backward)["resident"]


def test_a_gpu_without_cooperative_launches_streams():
    with emulator.active(limits=emulator.GPUS["sm_75"]._replace(cooperative=False)) as module:
        p = module.plan(MNIST)
    assert (p["team"], p["resident"]) == ("block", False)


def test_a_team_that_the_gpu_lacks_is_refused():
    with emulator.active(limits=emulator.GPUS["sm_80"]) as module:
        module.force_plan(team="cluster")
        with pytest.raises(RuntimeError, match="not eligible"):
            module.plan(MNIST)
