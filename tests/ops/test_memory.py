"""Memory: results are torch's own tensors, and running out is reported as torch reports it."""

import emulator
import pytest
import torch
from harness import linux_only, run_script

from capsroute import capsule_linear, check, dynamic_routing

# What a batch-size finder looks for in the error of torch's CPU allocator.
CPU_WORDS = "DefaultCPUAllocator: can't allocate memory"


def too_many_results(device="cpu"):
    return dynamic_routing(torch.ones(1, device=device).expand(2**50, 1, 4, 1), backend="native")


def test_a_large_gradient_can_be_resized():
    gradient = check.run(check.Case((8, 1152, 10, 16)).tensors(), backend="native")["grad_u_hat"]
    expected = gradient.flatten().clone()
    gradient.resize_(2 * len(expected))
    assert torch.equal(gradient[: len(expected)], expected)


@linux_only
def test_a_freed_gradient_goes_back_to_the_system():
    # The gradient takes 189 MB.
    (held,) = run_script("""
import psutil
def backward(u_hat):
    torch.autograd.grad(capsroute.dynamic_routing(u_hat.requires_grad_()).sum(), u_hat)
backward(torch.rand(2, 1152, 10, 16))
u_hat = torch.rand(256, 1152, 10, 16)
before = psutil.Process().memory_info().rss
backward(u_hat)
print(psutil.Process().memory_info().rss - before)
""")
    assert int(held) < 20e6


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(2**50),
        too_many_results,
        lambda: dynamic_routing(torch.ones(1).expand(1, 2**62, 1, 1), backend="native"),
        lambda: capsule_linear(torch.ones(1, 2**22, 1), torch.ones(1, 2**22, 1, 1)),
    ],
    ids=["torch itself", "results", "working memory", "the layer's votes"],
)
def test_running_out_on_the_cpu_reads_as_torchs_own_error(call):
    with pytest.raises(RuntimeError, match=CPU_WORDS):
        call()


def test_running_out_under_the_cuda_bindings_is_an_out_of_memory_error():
    with emulator.active(), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        too_many_results()


@pytest.mark.gpu
def test_running_out_on_a_gpu_is_an_out_of_memory_error():
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        too_many_results("cuda")
    assert dynamic_routing(torch.ones(1, 2, 3, 4, device="cuda")).isfinite().all()


@linux_only
def test_a_failed_allocation_in_a_worker_thread_raises():
    # Each of two threads takes a sample, and needs at least 1 GiB for its blocks' sums.
    words = run_script("""
import resource
torch.set_num_threads(2)
def route(J):
    return capsroute.dynamic_routing(torch.ones(1).expand(2, 512, J, 1), backend="native")
before = route(64)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
try:
    route(2**23)
except RuntimeError as error:
    print(error)
print(torch.equal(route(64), before))
""")
    assert CPU_WORDS in " ".join(words)
    assert "working memory" in " ".join(words)
    assert words[-1] == "True"
