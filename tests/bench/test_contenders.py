"""The benchmark's contenders compute what we do, and its figures mean what they say."""

import pytest
import torch
from harness import linux_only, run_script

from benchmarks import capsnet, random_shapes
from benchmarks.workloads import VARIANTS, Layer, Squash, Variant
from capsroute import check
from capsroute.bench import baselines, contenders, timing
from capsroute.bench.contenders import PASSES, Contest
from capsroute.bench.workloads import Workload

CPU = torch.device("cpu")
SHAPE = (3, 21, 5, 8)
WORKLOADS = {
    "plain": Workload(SHAPE),
    **{name: Variant(SHAPE, name) for name in VARIANTS},
    "layer": Layer(SHAPE, E=4),
    "shared layer": Layer(SHAPE, E=4, shared=True),
}


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (title, name)
        for title, workload in WORKLOADS.items()
        for name in contenders.names(workload, CPU)
        if title == "plain" or not name.startswith("compile")
    ],
)
def test_contender_computes_routing(workload, name):
    contest = Contest(WORKLOADS[workload], CPU)
    keywords = {} if workload == "plain" else contest.workload.case.keywords()
    expected = check.Expected(contest.tensors, **keywords)
    routed = contest.call(name, "forward")()
    results = [routed] if isinstance(routed, torch.Tensor) else list(routed)
    results += contest.call(name, "backward")()
    shares = expected.shares(dict(zip(expected.exact, results, strict=True)))
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("formulation", baselines.FORMULATIONS.values())
@pytest.mark.parametrize("r", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        check.BASE_OPTIONS,
        check.OPTIONS,
        ("mask", "inputs"),
        ("leaky", "inputs"),
        ("leaky", "mask", "bias"),
        ("unit", "replace"),
        ("query", "scaled", "mask"),
    ],
)
def test_baselines_combine_options(formulation, r, options):
    case = check.Case(SHAPE, r, torch.float64, options=options)
    inputs = {n: x for n, x in case.tensors().items() if not n.startswith("grad_")}
    inputs["u_hat"] = inputs["u_hat"].nan_to_num()
    torch.testing.assert_close(
        baselines.route(formulation, **inputs, **case.keywords()),
        check.dynamic_routing(**inputs, **case.keywords(), backend="reference"),
    )


@pytest.mark.parametrize("which", PASSES)
def test_the_baselines_of_squash_agree_with_it(which):
    contest = Contest(Squash((3, 5, 4, 7), dim=2), CPU)
    for name in ("tutorial", "eager/squares", "eager/norm"):
        torch.testing.assert_close(contest.call(name, which)(), contest.call("ours", which)())


@pytest.mark.parametrize("call", random_shapes.CALLS)
def test_a_seed_names_a_draw_of_shapes(call):
    drawn = random_shapes.workloads(call, seed=1, count=40)
    assert drawn == random_shapes.workloads(call, seed=1, count=40)
    assert len({*drawn, *random_shapes.workloads(call, seed=2, count=40)}) == 80


def test_a_drawn_layer_is_judged_by_plain_pytorch_and_by_our_own_routing(monkeypatch):
    seconds = {"ours": 2, random_shapes.UNFUSED: 3, "eager/dense": 8}
    monkeypatch.setattr(
        Contest, "call", lambda _, n, which: lambda: torch.tensor(seconds.get(n, 9.0))
    )
    monkeypatch.setattr(timing, "wall_seconds", lambda call, device: float(call()))
    monkeypatch.setattr(random_shapes, "difference", lambda *_: 0)
    result = random_shapes.measure(WORKLOADS["layer"], compiled=False)
    assert (result.over_plain, result.over_unfused, result.worst()) == ([4, 4], [1.5, 1.5], 1.5)


def test_compiled_baselines_outlast_the_recompile_limit(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: compile_(f, backend="eager", **how))

    def traced(x):
        return x + torch.compiler.is_compiling()

    for size in range(1, torch._dynamo.config.recompile_limit + 3):
        assert contenders.compile_apart(traced)(torch.zeros(size)).sum() == size


def test_contenders_take_turns(monkeypatch):
    order, seconds = [], iter([1.0, 10.0, 3.0, 30.0, 2.0, 20.0])
    monkeypatch.setattr(timing, "wall_seconds", lambda call, device: call() or next(seconds))
    figures = timing.take_turns({n: lambda n=n: order.append(n) for n in "ab"}, CPU, rounds=3)
    assert order == list("ababab")
    assert figures["a"] == {"median": 2.0, "low": 1.5, "high": 2.5, "rounds": 3}
    assert figures["b"]["median"] == 20.0


def test_only_hopeless_formulations_drop_out(monkeypatch):
    seconds = {"ours": 1, "tutorial": 50, "eager/a": 10, "eager/b": 12, "eager/c": 40}
    monkeypatch.setattr(timing, "wall_seconds", lambda call, device: call())
    figures = contenders.race({name: lambda s=s: s for name, s in seconds.items()}, CPU)
    dropped = [name for name, f in figures.items() if f["rounds"] < contenders.ROUNDS["cpu"]]
    assert dropped == ["eager/c"]


@linux_only
def test_kept_pages_spare_every_contender_its_page_faults():
    fresh, kept = run_script("""
import resource
from capsroute.bench import timing
def faults():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 2**27
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), timing.keep_pages() and faults())
""")
    assert 10 * int(kept) < int(fresh)


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        first = torch.empty(1000, dtype=torch.uint8)
        torch.empty(4000, dtype=torch.uint8)
        return first, torch.empty(2000, dtype=torch.uint8)

    assert timing.peak_bytes(call, CPU) == 5000


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * ("compile" in n))
        for n in capsnet.STEP_CONTENDERS["cpu"][1:]
    ],
)
def test_training_contenders_take_the_same_steps(name):
    ours, other = (capsnet.step(n, CPU, batch_size=2) for n in ("ours", name))
    for _ in range(2):
        torch.testing.assert_close(other(), ours(), rtol=1e-4, atol=0)


def test_plain_inference_runs_none_of_our_operators_and_agrees():
    outputs = {}
    for name in ("ours", "eager/dense"):
        with torch.autograd.profiler.profile() as profile:
            outputs[name] = capsnet.inference(name, CPU, batch_size=32)()
        assert any("capsroute" in e.name for e in profile.function_events) == (name == "ours")
    torch.testing.assert_close(*outputs.values(), rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_compiled_inference_agrees():
    outputs = [capsnet.inference(name, CPU, batch_size=1)() for name in ("ours", capsnet.BASELINE)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("which", PASSES)
def test_graph_replays_on_the_current_votes(which):
    contest = Contest(Workload(SHAPE), torch.device("cuda"))
    replay = contest.call("ours/graph", which)
    contest.tensors["u_hat"].neg_()
    assert contenders.difference(replay(), contest.call("tutorial", which)()) < 1e-4
