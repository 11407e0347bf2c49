"""What is particular to the CPU kernels: instruction sets, threads and conversions."""

import pytest
import torch
from harness import assert_same_bits, linux_only, run_script

from capsroute import check
from capsroute.ops.backend import CPU
from capsroute.ops.options import COSINE, SQUASH, Options

ALL_OPTIONS = ("bias", "logits", "mask", "leaky", "couplings")
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request):
    paths = CPU.paths()
    if request.param not in paths:
        pytest.skip(f"this processor has no {request.param}")
    with paths[request.param]():
        yield request.param


def test_the_best_instruction_set_is_the_default():
    module = CPU.module
    names = module.instruction_sets()
    assert names == ["baseline", "avx2", "avx512"][: len(names)]
    assert module.instruction_set() == names[-1]
    assert torch.backends.cpu.get_cpu_capability().lower() in {*names, "default", "sve256"}


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="'mmx'; this processor has baseline"):
        CPU.module.set_instruction_set("mmx")


@pytest.mark.parametrize("axis", [(), ("inputs",)], ids=["outputs", "inputs"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((1, 1000, 11, 16), torch.float32, id="one sample is shared"),
        pytest.param((7, 700, 13, 10), torch.bfloat16, id="a left-over sample is shared"),
        pytest.param((2, 1030, 800, 3), torch.float32, id="large samples are all shared"),
    ],
)
@pytest.mark.parametrize("rule", [(), ("query",)], ids=["plain", "cosine with a query"])
def test_threads_change_no_bit(instruction_set, set_threads, shape, dtype, axis, rule):
    case = check.Case(shape, dtype=dtype, options=ALL_OPTIONS + axis + rule)
    tensors, results = case.tensors(), []
    for threads in (1, 2, 3):
        set_threads(threads)
        companions = {name: tensors[name] for name in ("bias", "logits", "mask", *rule)}
        options = Options(over_inputs=bool(axis), leaky=True, couplings=True, **companions)
        options = options._replace(agreement=COSINE if rule else SQUASH)
        wanted = True, True, True, bool(rule)
        # The bare operators, since torch's own sum over the batch may depend on the threads.
        v, c, sums = CPU.operators["route"](*options, tensors["u_hat"], True)
        grads = CPU.operators["route_backward"](*options, tensors["u_hat"], sums, v, c, *wanted)
        results.append((v, c, sums, *grads))
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


@linux_only
def test_one_sample_uses_exactly_the_threads_that_torch_allows():
    started = run_script("""
u_hat = torch.ones(16).expand(1, 4096, 10, 16)
for threads in (1, 2):
    torch.set_num_threads(threads)
    torch.get_num_threads()
    before = len(os.listdir("/proc/self/task"))
    capsroute.dynamic_routing(u_hat, backend="native")
    print(len(os.listdir("/proc/self/task")) - before)
""")
    assert started == ["0", "1"]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("D", [1, 2, 4, 8, 16])
def test_every_half_number_is_read_exactly(instruction_set, dtype, D):
    # With one output, the first sum is that of the votes.
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1, 1, D)
    u_hat = torch.cat([numbers, torch.zeros_like(numbers)], 1)
    _, _, sums = CPU.operators["route"](*Options(r=1), u_hat, True)
    assert_same_bits(sums, numbers.float())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("D", [1, 3, 5, 9, 16, 21])
def test_half_results_are_the_float32_ones_rounded_once(instruction_set, dtype, D):
    tensors = check.Case((48, 21, 3, D), dtype=dtype, options=ALL_OPTIONS).tensors()
    # Gradients from below float16's subnormals to past its largest number.
    scales = 2.0 ** torch.linspace(-26, 14, 48).view(-1, 1, 1)
    for name in ("grad_v", "grad_c"):
        tensors[name] = (tensors[name] * scales).to(dtype)
    tensors["u_hat"][-1, :, 0, 0] = torch.nan
    wide = {name: x.float() if x.dtype == dtype else x for name, x in tensors.items()}
    half, single = (check.run(t, backend="native", return_couplings=True) for t in (tensors, wide))
    for name, result in half.items():
        assert_same_bits(result, single[name].to(result.dtype))


def test_a_loss_with_no_gradient_on_closed_routes_spreads_no_nan(instruction_set):
    case = check.Case((2, 40, 5, 16), options=("logits", "couplings"))
    tensors = case.tensors()
    expected = check.run(tensors, backend="native", **case.keywords())
    tensors["grad_c"][tensors["logits"].isinf()] = -torch.inf
    assert_same_bits(check.run(tensors, backend="native", **case.keywords()), expected)
