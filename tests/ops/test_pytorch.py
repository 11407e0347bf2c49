"""Routing under the rest of PyTorch: autograd, transforms, compiling and exporting."""

from functools import partial

import pytest
import torch
from harness import operators_run
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from capsroute import check, dynamic_routing
from capsroute.check import BASE_OPTIONS, LAYOUTS, OPTIONS, Case
from capsroute.ops.backend import OPERATORS
from capsroute.ops.options import Options

SHAPE = (3, 6, 4, 5)
ONCE_EACH_WAY = {"capsroute::route": 1, "capsroute::route_backward": 1}
NOT_DETACHED = tuple(option for option in BASE_OPTIONS if option != "detach")
COMPANIONS = ("bias", "logits", "mask", "query")
route = partial(dynamic_routing, backend="native")
plain = partial(dynamic_routing, backend="reference")
plain_or_options = pytest.mark.parametrize(
    "options", [(), BASE_OPTIONS, OPTIONS], ids=["plain", "options", "rules"]
)


class Router(torch.nn.Module):
    """A case's call, with its tensors as positional arguments and a tuple as its result."""

    def __init__(self, case):
        super().__init__()
        self.keywords = case.keywords()

    def forward(self, u_hat, bias=None, logits=None, mask=None, query=None):
        routed = dynamic_routing(
            u_hat,
            bias=bias,
            logits=logits,
            mask=mask,
            query=query,
            backend="native",
            **self.keywords,
        )
        return routed if isinstance(routed, tuple) else (routed,)


def arguments(tensors):
    return tuple(tensors[name] for name in ("u_hat", *COMPANIONS) if name in tensors)


def verify(function, case, device="cpu"):
    """Hold a transformed Router to the tolerance, both ways; give the operators that ran."""
    tensors = case.tensors(device)
    names = [name for name in ("u_hat", "bias", "logits", "query") if name in tensors]
    leaves = {name: tensors[name].requires_grad_() for name in names}
    with operators_run() as counts:
        results = dict(zip("vc", function(*arguments(tensors)), strict=False))
        upstream = [tensors[f"grad_{name}"] for name in results]
        grads = torch.autograd.grad(list(results.values()), list(leaves.values()), upstream)
    results.update({f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)})
    expected = check.Expected(case.tensors(), **case.keywords())
    shares = expected.shares({name: y.detach() for name, y in results.items()})
    assert max(shares.values()) <= 1, shares
    return counts


def votes(device, shape=SHAPE):
    return Case(shape, dtype=torch.float64).tensors(device)["u_hat"]


@pytest.mark.parametrize(
    ("options", "layout"),
    [((), "contiguous"), (OPTIONS, "BJID"), (("bias", "logits"), "unexpanded")],
    ids=["plain", "options", "shared"],
)
def test_one_compiled_graph_runs_the_kernels_at_every_batch_size(device, options, layout):
    def case(B):
        return Case((B, *SHAPE[1:]), options=options, layout=layout)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Router(case(7)), fullgraph=True, backend=counter)

    def with_dynamic_batch(*tensors):
        for x in tensors:
            if x.shape != SHAPE[2:]:
                torch._dynamo.mark_dynamic(x, 0)
        return compiled(*tensors)

    verify(with_dynamic_batch, case(7), device)
    for B in (2, 33):
        assert verify(with_dynamic_batch, case(B), device) == ONCE_EACH_WAY
    assert counter.frame_count == 1


@plain_or_options
def test_one_compiled_graph_takes_every_shape(device, options):
    # The counter would see the compiler start again, as it does for any float that must be fixed.
    options = tuple(option for option in options if option != "scaled")
    first, second = Case(SHAPE, options=options), Case((7, 11, 2, 9), options=options)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Router(first), fullgraph=True, dynamic=True, backend=counter)
    verify(compiled, first, device)
    assert verify(compiled, second, device) == ONCE_EACH_WAY
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "view",
    [lambda u: u.transpose(1, 2), lambda u: u[:, :, :1].expand(SHAPE), lambda u: u.mT],
    ids=["permuted", "shared", "strided"],
)
def test_views_made_inside_compiled_code(view):
    def loss(u, routing=route):
        return routing(view(u * 2)).cos().sum()

    u = votes("cpu").requires_grad_()
    value, expected = torch.compile(loss, fullgraph=True)(u), loss(u, plain)
    assert_close(value, expected)
    assert_close(torch.autograd.grad(value, u), torch.autograd.grad(expected, u))


def test_compiled_inference_with_two_calls(device):
    def stacked(u, routing=route):
        return routing(routing(u, r=2)[:, :, None].expand(-1, -1, 2, -1), leaky=True)

    compiled, u = torch.compile(stacked, fullgraph=True, backend="aot_eager"), votes(device)
    with torch.inference_mode():
        compiled(u)
        with operators_run() as counts:
            v = compiled(u)
    assert counts == {"capsroute::route": 2}
    assert_close(v, stacked(u, plain))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in ("BIDJ", "IJDB")])
def test_opcheck(device, layout):
    full = layout in ("BJID", "sliced", "shared")
    dtype = torch.bfloat16 if layout in ("JBID", "shared") else torch.float32
    case = Case(SHAPE, dtype=dtype, layout=layout, options=OPTIONS if full else ())
    # opcheck compares inputs before and after, and NaN equals nothing.
    given = case.tensors(device)
    given["u_hat"] = LAYOUTS[layout](given["u_hat"].nan_to_num().contiguous())
    companions = {name: given.get(name) for name in COMPANIONS}
    outputs = SHAPE[2] if layout == "unexpanded" else None
    routed = (*Options(3, outputs, *[full] * 4, **companions), given["u_hat"])
    sums = OPERATORS["route"](*routed, True)[2]
    backward = (*routed, sums, given["grad_v"], given.get("grad_c"), True, full, full, full)
    for name, args in (("route", (*routed, True)), ("route_backward", backward)):
        operator = OPERATORS[name]
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ((), "contiguous"),
        (NOT_DETACHED, "contiguous"),
        (("bias", "logits", "mask", "couplings"), "contiguous"),
        (("bias", "logits"), "unexpanded"),
        ((*COMPANIONS, "unit", "scaled", "unsquashed"), "contiguous"),
        ((*COMPANIONS, "cosine", "replace", "couplings"), "contiguous"),
    ],
    ids=["plain", "inputs", "outputs", "shared", "unit", "cosine"],
)
def test_gradcheck_and_gradgradcheck(device, options, layout):
    case = Case((2, 3, 2, 3), dtype=torch.float64, options=options, layout=layout)
    tensors = case.tensors(device)
    tensors["u_hat"].nan_to_num_()
    inputs = [x.requires_grad_(x.is_floating_point()) for x in arguments(tensors)]
    assert torch.autograd.gradcheck(Router(case), inputs, check_batched_grad=True)
    assert torch.autograd.gradcheck(Router(case), inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(
        Router(case), inputs, check_fwd_over_rev=True, fast_mode=True
    )


@pytest.mark.parametrize("detach", [False, True])
def test_a_gradient_penalty_where_one_input_comes_from_another(device, detach):
    def penalty_gradient(routing):
        u = votes(device).requires_grad_()
        v = routing(u, bias=u.mean((0, 1)), logits=u.sum(-1), detach=detach)
        (grad,) = torch.autograd.grad(v.cos().sum(), u, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), u)

    assert_close(penalty_gradient(route), penalty_gradient(plain))


def test_backward_twice_through_a_retained_graph(device):
    u = votes(device).requires_grad_()
    loss = route(u).sum()
    first = torch.autograd.grad(loss, u, retain_graph=True)
    assert_close(torch.autograd.grad(loss, u), first, rtol=0, atol=0)


def test_results_may_be_changed_in_place_but_votes_may_not(device):
    u = votes(device).requires_grad_()
    doubled = torch.autograd.grad(route(u).mul_(2).sum(), u)
    assert_close(doubled, torch.autograd.grad(2 * plain(u).sum(), u))
    copy = u.clone()
    v = route(copy)
    copy.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        v.sum().backward()


def test_vmap(device):
    stack = votes(device, (6, *SHAPE[1:])).unflatten(0, (2, 3))
    assert_close(torch.vmap(route)(stack), torch.stack([route(u) for u in stack]))
    masks = stack[..., 0, 0] > 0
    masked = torch.vmap(lambda mask: route(stack[0], mask=mask))(masks)
    assert_close(masked, torch.stack([route(stack[0], mask=mask) for mask in masks]))


def test_vmap_over_queries_under_another_rule(device):
    u, rule = votes(device), dict(agreement="cosine", scale=3, accumulate=False, squash=False)
    queries = u.transpose(0, 1)
    expected = torch.stack([route(u, query=query, **rule) for query in queries])
    assert_close(torch.vmap(lambda query: route(u, query=query, **rule))(queries), expected)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_call_follows_a_scale_that_changes(device, dynamic):
    compiled = torch.compile(route, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    u = votes(device)
    for scale in (0.5, 2.0, 3.0, 4, 5):
        assert_close(compiled(u, scale=scale), plain(u, scale=scale))


def test_per_sample_gradients(device):
    u = votes(device)
    per_sample = torch.vmap(torch.func.grad(lambda x: route(x[None]).cos().sum()))(u)
    route(u.requires_grad_()).cos().sum().backward()
    assert_close(per_sample, u.grad)


def test_jvp_and_forward_mode_equal_finite_differences(device):
    u = votes(device)
    tangent = u.flip(1)
    slope = (route(u + 1e-6 * tangent) - route(u - 1e-6 * tangent)) / 2e-6
    assert_close(torch.func.jvp(route, (u,), (tangent,))[1], slope)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(route(forward_ad.make_dual(u, tangent))).tangent, slope)


def test_every_way_to_a_jacobian_agrees(device):
    u = votes(device, (1, 3, 2, 3))
    jacobian = torch.autograd.functional.jacobian(route, u)
    assert_close(torch.func.jacrev(route)(u), jacobian)
    assert_close(torch.func.jacfwd(route)(u), jacobian)
    assert_close(torch.autograd.functional.jacobian(route, u, vectorize=True), jacobian)
    v = route(u.requires_grad_())
    basis = torch.eye(6, dtype=u.dtype, device=device).view(6, *v.shape)
    (rows,) = torch.vmap(lambda g: torch.autograd.grad(v, u, g, retain_graph=True))(basis)
    assert_close(rows.view_as(jacobian), jacobian)


def test_a_transform_inside_compiled_code():
    gradient, u = torch.func.grad(lambda x: route(x, r=2).cos().sum()), votes("cpu")
    assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(u), gradient(u))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_autocast_changes_nothing(device, dtype, backend):
    for votes_dtype in (dtype, torch.float32):
        case = Case(SHAPE, dtype=votes_dtype, options=OPTIONS)
        run = partial(check.run, case.tensors(device), backend=backend, **case.keywords())
        with torch.autocast(device, dtype):
            results = run()
        assert results["v"].dtype == votes_dtype
        assert results["grad_bias"].dtype == torch.float32
        assert_close(results, run(), rtol=0, atol=0)


@plain_or_options
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, options, reentrant):
    case = Case(SHAPE, options=options)
    tensors = case.tensors(device)
    u_hat = tensors["u_hat"].requires_grad_()
    with operators_run() as counts:
        routed = checkpoint(Router(case), *arguments(tensors), use_reentrant=reentrant)
        routed[0].backward(tensors["grad_v"])
    assert counts == {**ONCE_EACH_WAY, "capsroute::route": 2}
    tensors.pop("grad_c", None)
    assert_close(u_hat.grad, check.run(tensors, backend="native", **case.keywords())["grad_u_hat"])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_inference_runs_the_kernel(device, mode):
    bias = torch.nn.Parameter(votes(device)[0, 0])
    with mode(), operators_run() as counts:
        v = route(votes(device), bias=bias)
    assert counts == {"capsroute::route": 1}
    assert not v.requires_grad
    assert_close(v, plain(votes(device), bias=bias))


@pytest.mark.filterwarnings("error:capsroute")
@pytest.mark.parametrize("backend", ["auto", "native", "reference"])
def test_meta_tensors_give_shapes_and_dtypes(backend):
    case = Case(SHAPE, dtype=torch.bfloat16, options=OPTIONS)
    meta = check.run(case.tensors("meta"), backend=backend, **case.keywords())
    for name, y in check.run(case.tensors(), backend="reference", **case.keywords()).items():
        assert (meta[name].is_meta, meta[name].shape, meta[name].dtype) == (True, y.shape, y.dtype)


def batch_axes(case):
    batch = {0: torch.export.Dim("batch")}
    return tuple(None if x.shape == SHAPE[2:] else batch for x in arguments(case.tensors()))


@plain_or_options
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_only_torch(options, strict):
    case = Case(SHAPE, options=options)
    program = torch.export.export(
        Router(case), arguments(case.tensors()), dynamic_shapes=batch_axes(case), strict=strict
    )
    assert verify(program.module(), Case((7, *SHAPE[1:]), options=options)) == {}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_needs_only_torch():
    case = Case(SHAPE)
    traced = torch.jit.trace(Router(case), arguments(case.tensors()))
    assert verify(traced, Case((7, *SHAPE[1:]))) == {}


@plain_or_options
def test_onnx_in_onnxruntime(options):
    onnxruntime = pytest.importorskip("onnxruntime")
    case = Case(SHAPE, options=options)
    program = torch.onnx.export(
        Router(case).eval(), arguments(case.tensors()), dynamic_shapes=batch_axes(case), dynamo=True
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for B in (1, 7):
        tensors = Case((B, *SHAPE[1:]), options=options).tensors()
        tensors["u_hat"][0] = 0
        outputs = session.run(None, {x.name: tensors[x.name].numpy() for x in session.get_inputs()})
        results = dict(zip("vc", map(torch.from_numpy, outputs), strict=False))
        assert max(check.Expected(tensors, **case.keywords()).shares(results).values()) <= 1
