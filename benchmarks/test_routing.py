"""Each contender on its own, for pytest-benchmark's tables and its comparisons between commits.

pytest benchmarks -k "cpu and mnist:plain"
"""

import functools

import pytest
import torch

from capsroute.bench import contenders, timing
from capsroute.bench.contenders import PASSES, Contest

from .workloads import LARGEST_DIFFERENCE, WORKLOADS

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
DEVICES = [CPU, CUDA] if torch.cuda.is_available() else [CPU]

contest_of = functools.lru_cache(maxsize=1)(Contest)


@pytest.fixture(scope="module", autouse=True)
def _keep_pages():
    timing.keep_pages()


@pytest.mark.parametrize(
    ("workload", "device", "which", "contender"),
    [
        (name, device, which, contender)
        for name, workload in WORKLOADS.items()
        for device in DEVICES
        for which in PASSES
        for contender in contenders.names(workload, device)
    ],
    ids=str,
)
def test_routing(benchmark, workload, device, which, contender):
    benchmark.group = f"{device} {workload} {which}"
    contest = contest_of(WORKLOADS[workload], device)
    call = contest.call(contender, which)
    # Against another contender, since none can differ from itself.
    expected = contest.call("tutorial" if contender == "ours" else "ours", which)()
    assert contenders.difference(call(), expected) <= LARGEST_DIFFERENCE
    del expected

    benchmark(lambda: (call(), timing.synchronize(device)))
    if device == CUDA:
        rounds = contenders.ROUNDS["cuda"]
        benchmark.extra_info.update(timing.take_turns({"cold_l2": call}, device, rounds))
    if not contender.endswith("/graph"):
        benchmark.extra_info["peak_bytes"] = timing.peak_bytes(call, device)
