"""Launches on a real GPU: streams, graphs, devices, and what is launched and allocated."""

import pytest
import torch

from capsroute import check, dynamic_routing
from capsroute.check import Case
from capsroute.ops.backend import CUDA

pytestmark = pytest.mark.gpu
CASE = Case((4, 600, 10, 16))


@pytest.fixture(params=["block", "cluster", "grid"])
def team(request):
    if request.param == "cluster" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    CUDA.module.force_plan(team=request.param)
    yield
    CUDA.module.force_plan()


def run(tensors):
    return check.run(tensors, backend="native")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_the_kernels_follow_the_current_stream(team):
    tensors = CASE.tensors("cuda")
    expected = run(tensors)
    late = {name: torch.zeros_like(x) for name, x in tensors.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream the kernels would run before their inputs are there.
        torch.cuda._sleep(200_000_000)
        for name, x in tensors.items():
            late[name].copy_(x)
        assert_same(run(late), expected)


def test_several_streams_at_once(team):
    inputs = [Case(CASE.shape, seed=seed).tensors("cuda") for seed in range(4)]
    expected = [run(tensors) for tensors in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for stream, tensors in [*zip(streams, inputs, strict=True)] * 10:
        with torch.cuda.stream(stream):
            results.append(run(tensors))
    torch.cuda.synchronize()
    assert_same(results, expected * 10)


def test_a_captured_graph_routes_new_votes(team):
    tensors = CASE.tensors("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(tensors)
    for seed in (1, 2):
        fresh = Case(CASE.shape, seed=seed).tensors("cuda")
        for name, x in fresh.items():
            tensors[name].copy_(x)
        graph.replay()
        assert_same(results, run(fresh))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_votes_on_a_device_that_is_not_current(team):
    assert max(check.errors(CASE, "cuda:1").values()) <= 1
    assert torch.cuda.current_device() == 0


def test_one_launch_each_way(team):
    tensors = CASE.tensors("cuda")
    run(tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(tensors)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(names) == 2
    assert all("routing_kernel" in name for name in names)


@pytest.mark.parametrize("shape", [(128, 1152, 10, 16), (8, 1024, 64, 64), (2, 500, 1000, 16)])
def test_no_temporary_of_the_votes_size(shape):
    u_hat = torch.randn(shape, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    dynamic_routing(u_hat, backend="native").sum().backward()
    beside_gradient = torch.cuda.max_memory_allocated() - before - u_hat.grad.nbytes
    assert beside_gradient < u_hat.nbytes / 4
