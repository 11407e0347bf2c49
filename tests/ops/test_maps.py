"""`spatial_routing` and `capsule_conv`."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same_bits
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from capsroute import capsule_conv, capsule_linear, check, dynamic_routing, spatial_routing
from capsroute.bench import timing
from capsroute.check import Case, MapCase
from capsroute.ops import conv, maps, spatial

MAP_OPTIONS = tuple(o for o in check.OPTIONS if o not in ("logits", "mask", "couplings", "query"))
SPATIAL = MapCase(Case((2, 3, 4, 8), options=("bias",)), (3, 5))
CONV = MapCase(Case((2, 2, 3, 4), E=5, options=("bias",)), (5, 6), False, (3, 2), (2, 1), 1)
both_calls = pytest.mark.parametrize("case", [SPATIAL, CONV], ids=["spatial", "conv"])


def verify(kernel, case):
    shares = check.errors(case, kernel.device, kernel.backend)
    assert max(shares.values()) <= 1, shares


def arguments(case, device="cpu", learning=False):
    given = {name: x for name, x in case.tensors(device).items() if name != "grad_v"}
    return {name: x.requires_grad_(learning) for name, x in given.items()}


def call_of(case, **keywords):
    return functools.partial(check.public_call(case.tensors()), **case.keywords() | keywords)


def use_parts_of(monkeypatch, size):
    monkeypatch.setattr(spatial, "PART_BYTES", size)
    monkeypatch.setattr(conv, "PART_BYTES", size)


def test_spatial_routing_is_routing_at_each_position():
    tensors = arguments(SPATIAL)
    v = spatial_routing(**tensors, r=2)
    for h, w in itertools.product(range(3), range(5)):
        wanted = dynamic_routing(tensors["votes"][..., h, w], 2, bias=tensors["bias"])
        torch.testing.assert_close(v[..., h, w], wanted)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_capsule_conv_is_the_layer_on_each_window(backend, seeded):
    x, weight = torch.randn(2, 3, 4, 6, 7), torch.randn(3, 2, 3, 5, 6, 4) / 3
    v = capsule_conv(x, weight, stride=(2, 1), padding=(1, 2), dilation=(1, 3), backend=backend)
    assert v.shape == (2, 5, 6, 3, 8)
    padded = F.pad(x, [2, 2, 1, 1])
    for h, w in itertools.product(range(3), range(8)):
        window = padded[..., 2 * h : 2 * h + 3, w : w + 4 : 3].permute(0, 3, 4, 1, 2)
        wanted = capsule_linear(window.flatten(1, 3), weight.flatten(0, 2))
        torch.testing.assert_close(v[..., h, w], wanted)


@st.composite
def cases(draw):
    count = draw(st.integers(1, 3))

    def for_each_side(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * count))

    at = Case(
        draw(st.tuples(*(st.integers(1, most) for most in (3, 3, 5, 17)))),
        r=draw(st.integers(1, 4)),
        dtype=draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])),
        scale=draw(st.sampled_from([1, 0.3, 0.03])),
        options=tuple(option for option in MAP_OPTIONS if draw(st.booleans())),
        E=draw(st.just(0) | st.integers(1, 9)),
    )
    sides, kernel = for_each_side(1, (20, 6, 3)[count - 1]), for_each_side(1, 4 - count // 2)
    stride, padding, dilation = for_each_side(1, 3), for_each_side(0, 2), for_each_side(1, 2)
    fits = zip(sides, kernel, padding, dilation, strict=True)
    assume(not at.E or all(size + 2 * p > (k - 1) * d for size, k, p, d in fits))
    return MapCase(at, sides, draw(st.booleans()), kernel, stride, padding, dilation)


def test_random_cases(fused, monkeypatch):
    @settings(max_examples=25 if fused.name == "emulated" else 60)
    @given(cases(), st.sampled_from([2**26, 2**14]))
    def verify_one(case, part_bytes):
        use_parts_of(monkeypatch, part_bytes)
        verify(fused, case)

    verify_one()


@both_calls
@pytest.mark.parametrize("part_bytes", [1, 1000, 3000])
def test_small_parts(fused, case, part_bytes, monkeypatch):
    use_parts_of(monkeypatch, part_bytes)
    verify(fused, case)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda u: u,
        lambda u: u[..., 1:-1, ::2],
        lambda u: u.transpose(-1, -2),
        lambda u: u.movedim(3, -1).contiguous().movedim(-1, 3),
        lambda u: u[:1, :, :1].expand(u.shape),
    ],
    ids=["first", "cropped", "transposed", "D last", "expanded"],
)
def test_a_map_of_several_slabs_in_any_layout(device, arrange, set_threads):
    case = MapCase(Case((3, 5, 2, 7), options=("bias", "cosine")), (13, 19))
    tensors = case.tensors(device)
    tensors["votes"] = arrange(tensors["votes"])
    tensors["grad_v"] = tensors["votes"][:, 0].cos()
    results = check.run(tensors, **case.keywords())
    assert max(check.Expected(tensors, **case.keywords()).shares(results).values()) <= 1
    set_threads(3)
    assert torch.equal(check.run(tensors, **case.keywords())["grad_votes"], results["grad_votes"])


def test_windows_that_see_only_padding(fused, monkeypatch):
    use_parts_of(monkeypatch, 1)
    verify(fused, replace(CONV, sides=(1, 2), kernel=(1, 1), padding=3))


@pytest.mark.parametrize("positions", [(1, 1), (5, 7), (3, 4, 5), (2, 3, 1, 9)], ids=str)
@pytest.mark.parametrize("most", [0, 1, 4, 19, 1000])
def test_parts_take_each_position_once_and_in_order(positions, most):
    numbers = torch.arange(math.prod(positions)).view(positions)
    taken = [maps.rows(numbers, part) for part in maps.parts(positions, most)]
    assert torch.equal(torch.cat(taken), numbers.flatten())
    assert max(map(len, taken)) <= max(most, 1)
    assert all(run.untyped_storage() is numbers.untyped_storage() for run in taken)


def test_channels_last_votes_are_one_call_with_no_copy(fused):
    votes = replace(SPATIAL, channels_last=True).tensors(fused.device)["votes"]
    spatial_routing(votes)
    assert fused.launches == [("route", votes.data_ptr())]


@both_calls
def test_a_call_repeats_its_bits(device, case):
    tensors = case.tensors(device)
    assert_same_bits(*(check.run(tensors, **case.keywords()) for _ in range(2)))


@both_calls
def test_nan_spoils_only_the_positions_that_see_it(fused, case):
    tensors = arguments(case, fused.device)
    clean = call_of(case)(**tensors)
    next(iter(tensors.values()))[0, 0, 0, ..., 0, 0] = math.nan
    spoilt = call_of(case)(**tensors)
    seeing = torch.zeros_like(clean, dtype=torch.bool)
    seeing[0, :, :, 0, : 2 if case is CONV else 1] = True
    assert torch.equal(spoilt.isnan(), seeing)
    assert torch.equal(spoilt[~seeing], clean[~seeing])


@pytest.mark.parametrize("agreement", ["squash", "unit", "cosine"])
@both_calls
def test_zeros_give_zeros(fused, case, agreement):
    tensors = {name: x for name, x in case.tensors(fused.device).items() if name != "bias"}
    next(iter(tensors.values())).zero_()
    results = check.run(tensors, **case.keywords() | {"agreement": agreement})
    assert not any(y.any() for y in results.values())


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis(empty):
    B, T, J, D, S = (0 if axis == empty else 3 for axis in range(5))
    x, weight, votes = (
        torch.ones(shape, requires_grad=True)
        for shape in ((B, T, 2, 4, S), (3, 3, T, J, D, 2), (B, T, J, D, 4, S))
    )
    for v, leaves in (
        (capsule_conv(x, weight, padding=1), [x, weight]),
        (spatial_routing(votes), [votes]),
    ):
        assert v.shape == (B, J, D, 4, S)
        assert not v.any()
        assert not any(grad.any() for grad in torch.autograd.grad(v.sum(), leaves))


def test_a_large_convolution_holds_under_a_tenth_of_its_votes():
    case = MapCase(Case((8, 8, 16, 16), E=16), (48, 48), False, (3, 3), 1, 1)
    tensors = case.tensors()
    results = check.run(tensors, **case.keywords())
    peak = timing.peak_bytes(lambda: check.run(tensors, **case.keywords()), torch.device("cpu"))
    votes = 9 * 8 * results["v"].nbytes
    assert peak - sum(y.nbytes for y in results.values()) < votes / 10


def test_a_part_whose_votes_torch_forms_is_sized_by_those_votes():
    case = MapCase(Case((2, 2, 128, 16), E=64), (24, 24), False, (3, 3), 1, 1)
    call, tensors = call_of(case), arguments(case)
    peak = timing.peak_bytes(lambda: call(**tensors), torch.device("cpu"))
    assert conv.PART_BYTES / 2 < peak < conv.PART_BYTES * 1.5


@both_calls
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(device, case, channels_last, dynamic):
    call = call_of(case)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for sides in ((5, 6), (7, 4))[: 1 + dynamic]:
        tensors = arguments(replace(case, sides=sides, channels_last=channels_last), device, True)
        results = (f(**tensors) for f in (compiled, call))
        leaves = list(tensors.values())
        torch.testing.assert_close(*((v, torch.autograd.grad(v.sum(), leaves)) for v in results))


class Wrapper(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        (self.name, _), *rest = arguments(case).items()
        self.call, self.rest = call_of(case), torch.nn.ParameterDict(dict(rest))

    def forward(self, x):
        return self.call(x, **self.rest)


@both_calls
def test_export_fx_vmap_and_meta(case):
    model, x = Wrapper(case), next(iter(arguments(case).values()))
    expected = model(x)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "capsroute" not in str(program.graph)
    torch.testing.assert_close(program.module()(x[:1]), expected[:1])
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
    torch.testing.assert_close(torch.vmap(model)(x[None])[0], expected)
    assert model.to("meta")(x.to("meta")).shape == expected.shape


@both_calls
def test_higher_derivatives(case):
    small = replace(
        case, at=replace(case.at, shape=(1, 2, 2, 2), dtype=torch.float64), sides=(2, 2)
    )
    tensors, call = arguments(small, learning=True), call_of(small)

    def by_position(*given):
        return call(**dict(zip(tensors, given, strict=True)))

    assert torch.autograd.gradcheck(by_position, tuple(tensors.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(by_position, tuple(tensors.values()), fast_mode=True)


def test_autocast_gives_a_convolution_the_products_dtype(device):
    tensors = arguments(CONV, device, learning=True)
    with torch.autocast(device, torch.bfloat16):
        v = call_of(CONV)(**tensors)
    v.sum().backward()
    assert (v.dtype, tensors["weight"].grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(v.float(), call_of(CONV)(**tensors), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (SPATIAL, "votes", torch.ones(2, 3, 4, 8)),
        (SPATIAL, "votes", torch.ones(2, 3, 4, 8, 1, 1, 1, 1)),
        (SPATIAL, "votes", torch.ones(2, 3, 4, 8, 5, dtype=torch.int64)),
        (SPATIAL, "bias", torch.ones(4, 8, 1, 1)),
        (SPATIAL, "r", 0),
        (CONV, "x", torch.ones(2, 2, 5)),
        (CONV, "x", torch.ones(2, 2, 5, 9, 9).tolist()),
        (replace(CONV, padding=0), "x", torch.ones(2, 2, 5, 2, 9)),
        (CONV, "weight", torch.ones(3, 2, 3, 4, 5)),
        (CONV, "weight", torch.ones(3, 2, 1, 3, 4, 5)),
        (CONV, "weight", torch.ones(0, 2, 2, 3, 4, 5)),
        (CONV, "weight", torch.ones(3, 2, 2, 3, 4, 5).double()),
        (CONV, "stride", 0),
        (CONV, "stride", (1, 1, 1)),
        (CONV, "padding", -1),
        (CONV, "padding", "same"),
        (CONV, "dilation", 1.5),
        (CONV, "agreement", "dot"),
    ],
)
def test_a_bad_argument_is_named(case, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        call_of(case)(**arguments(case) | {name: value})
