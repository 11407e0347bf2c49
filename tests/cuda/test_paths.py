"""Every path that a launch plan can choose, in the emulator and on a GPU."""

import dataclasses

import emulator
import pytest
import torch

from capsroute import check
from capsroute.check import Case
from capsroute.ops.backend import CUDA

# A shape, what is forced, and what the forward plan must then be for the path to be the one named.
PATHS = {
    "one warp": ((3, 5, 4, 16), dict(team="block", threads=32), dict(resident=True)),
    "ragged step": ((2, 29, 10, 16), dict(team="block", threads=64), dict(resident=True)),
    "one stage": ((2, 29, 10, 16), dict(team="block", threads=64, slots=1), dict(resident=False)),
    "two stages": ((2, 53, 10, 16), dict(team="block", threads=64, slots=2), dict(resident=False)),
    "five stages": ((1, 45, 4, 64), dict(team="block", threads=32, slots=5), dict(resident=False)),
    "long column": ((1, 530, 3, 64), dict(team="block", threads=32, slots=3), dict(slots=3)),
    "cluster": ((2, 50, 10, 16), dict(team="cluster", blocks=4, threads=64), dict(resident=True)),
    "cluster, empty slices": ((2, 9, 3, 32), dict(team="cluster", blocks=8), dict(rows=2)),
    "cluster, streaming": (
        (2, 75, 10, 16),
        dict(team="cluster", blocks=2, threads=32, slots=2),
        dict(resident=False),
    ),
    "grid": ((2, 40, 10, 16), dict(team="grid", blocks=3, threads=64), dict(scatter=False)),
    "grid, scattered, empty slices": (
        (1, 9, 32, 16),
        dict(team="grid", blocks=7, threads=32),
        dict(scatter=True, rows=2),
    ),
    "grid, streaming": (
        (2, 23, 40, 16),
        dict(team="grid", blocks=2, threads=64, slots=2),
        dict(resident=False),
    ),
    "wide rows": ((2, 11, 37, 16), dict(team="block", threads=128), dict(segments=1)),
    "a warp for each vote": ((1, 5, 2, 512), dict(team="block"), dict(segments=1)),
    "segments": ((2, 7, 150, 4), dict(team="block", threads=64, slots=2), dict(segments=3)),
    "segments, cluster": (
        (1, 9, 70, 8),
        dict(team="cluster", blocks=2, threads=32),
        dict(segments=3),
    ),
    "segments, grid": ((1, 9, 35, 24), dict(team="grid", blocks=4, threads=64), dict(segments=2)),
    "long votes": ((2, 3, 2, 530), dict(team="block", threads=128), dict(segments=1)),
    "long votes, segments": ((1, 3, 2, 1100), dict(team="block", threads=64), dict(segments=4)),
    "state in the workspace": ((1, 3, 3, 9000), dict(team="block"), dict(state_in_shared=False)),
    "short votes": ((2, 41, 5, 8), dict(team="block", threads=64, slots=2), dict(form="narrow")),
    "padded votes": ((2, 23, 3, 24), dict(team="cluster", blocks=3), dict(form="narrow")),
    "short votes, wide rows": ((2, 9, 45, 4), dict(team="block"), dict(form="wide")),
    "padded votes, wide rows": ((2, 9, 5, 100), dict(team="grid", blocks=2), dict(form="wide")),
    "8-byte copies": ((2, 13, 5, 10), dict(team="block"), dict(unit=8)),
    "4-byte copies": ((2, 13, 7, 19), dict(team="block", threads=32, slots=2), dict(unit=4)),
    "one number": ((2, 70, 1, 1), dict(team="block"), dict(unit=4)),
}
EVERYTHING = ("bias", "logits", "mask", "leaky", "couplings")
VARIANTS = {
    "plain": {},
    "options": dict(options=EVERYTHING, layout="BJID", r=2),
    "inputs": dict(options=("inputs", *EVERYTHING), scale=1.0),
    "bfloat16": dict(dtype=torch.bfloat16, options=("bias", "leaky"), r=4),
    "float16": dict(dtype=torch.float16, options=("mask", "detach"), layout="offset"),
    "float64": dict(dtype=torch.float64, options=("logits", "detach"), r=2),
    "large": dict(scale=30.0, r=2),
    "rules": dict(options=(*check.RULES, "logits", "mask"), r=2),
    "unit": dict(dtype=torch.bfloat16, options=("unit", "query", "inputs", "detach"), r=2),
    "summed": dict(options=("logits", "mask"), layout="unexpanded", r=2),
    "summed halves": dict(dtype=torch.bfloat16, options=("logits",), layout="unexpanded", r=2),
}
every_path = pytest.mark.parametrize("path", PATHS)
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def assert_path_is_right(module, device, path, variant):
    shape, forced, wanted = PATHS[path]
    module.force_plan(**forced)
    plan = module.plan(shape)
    assert {key: plan[key] for key in wanted} == wanted
    assert_is_right(Case(shape, **VARIANTS[variant]), device)


def assert_is_right(case, device="cpu"):
    shares = check.errors(case, device)
    assert max(shares.values()) <= 1, f"{case}: {shares}"


@pytest.fixture
def gpu():
    assert CUDA.why_missing(torch.device("cuda", 0)) is None
    yield CUDA.module
    CUDA.module.force_plan()


@every_path
@every_variant
def test_emulated(path, variant):
    # The plain call gets every kind of schedule; the others take turns.
    for seed in range(3) if variant == "plain" else [list(VARIANTS).index(variant) % 4]:
        with emulator.active(seed, emulator.GPUS["sm_90"]) as module:
            assert_path_is_right(module, "cpu", path, variant)


@every_variant
@pytest.mark.parametrize(
    "forced",
    [
        dict(team="block"),
        dict(team="block", slots=1),
        dict(team="cluster", blocks=2),
        dict(team="grid", blocks=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", [0, 1])
def test_emulated_teams_take_many_samples(seed, forced, variant):
    with emulator.active(seed, emulator.GPUS["sm_90"]._replace(sms=1)) as module:
        module.force_plan(threads=128, **forced)
        assert_is_right(Case((9, 19, 6, 64), **VARIANTS[variant]))
        assert module.last_plan(backward=False)["teams"] < 5
        assert module.last_plan(backward=True)["teams"] < 5


def test_subnormal_couplings_are_not_flushed():
    # Every logit's gradient here is near 1e-37, and passes through a coupling below that.
    with emulator.active():
        assert_is_right(Case((1, 30, 4, 128), scale=100, options=("logits",), seed=39))


@pytest.mark.parametrize(("logit", "scale", "closed_scale"), [(25, 0.1, 1e30), (-29, 1e-15, 1e-15)])
def test_logits_far_from_zero_beside_extreme_votes(fused, logit, scale, closed_scale):
    tensors = Case((1, 6, 4, 16), scale=1).tensors()
    tensors["u_hat"] *= torch.tensor([scale, scale, scale, closed_scale])[:, None]
    tensors["logits"] = torch.tensor([logit, logit, logit, -torch.inf]).repeat(1, 6, 1)
    fused.verify(tensors)


def test_one_input_with_an_odd_stride(fused):
    tensors = Case((2, 1, 10, 16)).tensors(fused.device)
    tensors["u_hat"] = tensors["u_hat"].as_strided((2, 1, 10, 16), (160, 1, 16, 1))
    fused.verify(tensors)


def test_schedule_does_not_change_the_bits():
    case = Case((2, 50, 10, 16), options=EVERYTHING)
    runs = []
    for seed in range(4):
        with emulator.active(seed) as module:
            module.force_plan(team="cluster", blocks=3)
            runs.append(check.run(case.tensors(), backend="native", **case.keywords()))
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], rtol=0, atol=0)


@pytest.mark.gpu
@every_path
@every_variant
def test_small_on_gpu(gpu, path, variant):
    if PATHS[path][1]["team"] == "cluster" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    assert_path_is_right(gpu, "cuda", path, variant)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["plain", "options", "inputs", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [
        (128, 1152, 10, 16),
        (1, 1152, 10, 16),
        (16, 2048, 100, 16),
        (8, 1024, 64, 64),
        (1024, 50, 4, 64),
        (16384, 32, 8, 16),
        (300, 2500, 10, 12),
        (1, 400_000, 3, 8),
        (3, 40, 16384, 1),
        (3, 40, 1, 16384),
    ],
    ids=str,
)
def test_full_size_on_gpu(gpu, shape, variant):
    case = dataclasses.replace(Case(shape, **VARIANTS[variant]), scale=0.2)
    tensors, keywords = case.tensors("cuda"), case.keywords()
    results = check.run(tensors, backend="native", **keywords)
    shares = check.Expected(tensors, **keywords).shares(results)
    assert max(shares.values()) <= 1, shares
    for _ in range(5):
        again = check.run(tensors, backend="native", **keywords)
        assert all(torch.equal(again[name], results[name]) for name in results)
