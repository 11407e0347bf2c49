"""What the routing call and the bare operators accept, and how they refuse the rest."""

import math
import re

import numpy as np
import pytest
import torch

from capsroute import dynamic_routing
from capsroute.check import Case

B, I, J, D = SHAPE = (2, 6, 3, 4)
VOTES = Case(SHAPE).tensors()["u_hat"]
every_backend = pytest.mark.parametrize("backend", ["auto", "native", "reference"])


@every_backend
@pytest.mark.parametrize("shape", [(B, I, J, D, 1), (J, B, I, 1, D), (I, J, D), ()], ids=str)
def test_another_rank_is_refused_with_the_mend(backend, shape):
    with pytest.raises(ValueError, match=re.escape(str(list(shape)))) as error:
        dynamic_routing(torch.zeros(shape), backend=backend)
    for words in ("[B, I, J, D]", "squeeze(-1)", "squeeze(3).permute(1, 2, 0, 3)"):
        assert words in str(error.value)


@every_backend
@pytest.mark.parametrize(("outputs", "error"), [(0, ValueError), (2.0, TypeError)])
def test_outputs_is_a_count(backend, outputs, error):
    with pytest.raises(error, match=r"^outputs must be"):
        dynamic_routing(VOTES[:, :, :1], outputs=outputs, backend=backend)


BAD_ARGUMENTS = [
    ("u_hat", VOTES.long(), TypeError),
    ("u_hat", VOTES.cfloat(), TypeError),
    ("u_hat", VOTES.to(torch.float8_e4m3fn), TypeError),
    ("u_hat", VOTES.numpy(), TypeError),
    ("u_hat", VOTES.to_sparse(), TypeError),
    ("u_hat", torch.nested.nested_tensor(list(VOTES), layout=torch.jagged), TypeError),
    ("r", 0, ValueError),
    ("r", np.int64(-1), ValueError),
    ("r", 3.0, TypeError),
    ("r", True, TypeError),
    ("r", "3", TypeError),
    ("r", None, TypeError),
    ("r", torch.tensor(2.5), TypeError),
    ("outputs", J, ValueError),
    ("bias", torch.zeros(D), ValueError),
    ("bias", torch.zeros(D, J), ValueError),
    ("bias", torch.zeros(1, J, D), ValueError),
    ("bias", torch.zeros(J, D).double(), TypeError),
    ("bias", torch.zeros(J, D).half(), TypeError),
    ("bias", torch.zeros(J, D, device="meta"), ValueError),
    ("bias", torch.zeros(J, D).to_sparse(), TypeError),
    ("bias", True, TypeError),
    ("logits", torch.zeros(B, J, I), ValueError),
    ("logits", torch.zeros(B, I, J, 1), ValueError),
    ("logits", torch.zeros(1, B, I, J), ValueError),
    ("logits", torch.zeros(B, I, J).long(), TypeError),
    ("logits", torch.zeros(B, I, J, device="meta"), ValueError),
    ("logits", 0.0, TypeError),
    ("mask", torch.ones(I, dtype=torch.bool), ValueError),
    ("mask", torch.ones(B, I, 1, dtype=torch.bool), ValueError),
    ("mask", torch.ones(B, I), TypeError),
    ("mask", torch.ones(B, I, dtype=torch.bool, device="meta"), ValueError),
    ("softmax_over", "input", ValueError),
    ("softmax_over", 1, ValueError),
    ("leaky", "False", TypeError),
    ("leaky", 0.2, TypeError),
    ("detach", None, TypeError),
    ("detach", np.ones(2, bool), TypeError),
    ("agreement", "dot", ValueError),
    ("agreement", None, ValueError),
    ("agreement", np.ones(2), ValueError),
    ("scale", "2", TypeError),
    ("scale", True, TypeError),
    ("scale", None, TypeError),
    ("scale", torch.tensor(2.0), TypeError),
    ("scale", math.inf, ValueError),
    ("scale", -(10**400), ValueError),
    ("scale", np.float32("nan"), ValueError),
    ("accumulate", "no", TypeError),
    ("squash", torch.tanh, TypeError),
    ("query", torch.zeros(J, D), ValueError),
    ("query", torch.zeros(B, D, J), ValueError),
    ("query", torch.zeros(B, J, D).double(), TypeError),
    ("query", torch.zeros(B, J, D, device="meta"), ValueError),
    ("query", 0.0, TypeError),
    ("return_couplings", torch.tensor([True, False]), TypeError),
    ("backend", "cuda", ValueError),
]


@every_backend
@pytest.mark.parametrize(
    ("name", "value", "error"), BAD_ARGUMENTS, ids=[name for name, _, _ in BAD_ARGUMENTS]
)
def test_a_bad_argument_is_named(backend, name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        dynamic_routing(**{"u_hat": VOTES, "backend": backend, name: value})


def test_numpy_scalars_and_zero_or_one_are_taken_at_their_value(kernel):
    tensors = Case(SHAPE).tensors()
    loose = kernel.run(
        tensors,
        r=np.int32(2),
        leaky=np.True_,
        detach=0,
        return_couplings=1,
        scale=np.int8(2),
        squash=0,
    )
    strict = kernel.run(
        tensors, r=2, leaky=True, detach=False, return_couplings=True, scale=2.0, squash=False
    )
    torch.testing.assert_close(loose, strict, rtol=0, atol=0)


def test_a_lazily_negated_view_counts_as_negated(device):
    tensors = Case(SHAPE, options=("bias",)).tensors(device)
    results = []
    for negate in (torch._neg_view, torch.neg):
        u_hat, bias, grad_v = (negate(tensors[name]) for name in ("u_hat", "bias", "grad_v"))
        v = dynamic_routing(u_hat.requires_grad_(), bias=bias, backend="native")
        results.append((v, *torch.autograd.grad(v, u_hat, grad_v)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_tensor_subclass_stays_one(device):
    class Tagged(torch.Tensor):
        pass

    votes = VOTES.to(device)
    v = dynamic_routing(votes.as_subclass(Tagged), backend="native")
    assert type(v) is Tagged
    assert torch.equal(v, dynamic_routing(votes, backend="native"))


def operator_arguments(operator, device):
    tensors = Case(SHAPE, options=("bias", "logits", "mask", "couplings", "query")).tensors(device)
    values = {**tensors, "sums": torch.ones(B, 3, J, D, device=device), "r": 3, "outputs": None}
    return {
        argument.name: values.get(argument.name, True) for argument in operator._schema.arguments
    }


TENSOR_FAULTS = {
    "shorter": lambda x: x[:-1],
    "narrower": lambda x: x[..., :-1].contiguous(),
    "empty": lambda x: x[:0],
    "a rank lower": lambda x: x[0],
    "a rank higher": lambda x: x[..., None],
    "integer": lambda x: x.to(torch.int8),
    "half": lambda x: x.half(),
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
}
OPERATORS = [torch.ops.capsroute.route.default, torch.ops.capsroute.route_backward.default]


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_a_bare_operator_refuses_each_bad_tensor(device, operator, fault):
    good = operator_arguments(operator, device)
    assert operator(**good)[0].isfinite().all()
    for name, x in good.items():
        # Forward takes half votes beside float32 companions.
        valid = (fault, name) == ("half", "u_hat") and "keep" in good
        if isinstance(x, torch.Tensor) and not valid:
            with pytest.raises((RuntimeError, ValueError)):
                operator(**{**good, name: TENSOR_FAULTS[fault](x)})


@pytest.mark.gpu
@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_a_bare_operator_refuses_a_mix_of_devices(operator):
    good = operator_arguments(operator, "cuda")
    for name, x in good.items():
        if isinstance(x, torch.Tensor):
            with pytest.raises(RuntimeError, match="device"):
                operator(**{**good, name: x.cpu()})


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_a_bare_operator_refuses_strided_capsules(device, operator):
    good = operator_arguments(operator, device)
    with pytest.raises(RuntimeError, match="stride 1"):
        operator(**{**good, "u_hat": good["u_hat"].mT.contiguous().mT})


@pytest.mark.parametrize("r", [0, -1, 2**31, 2**40 + 1])
def test_the_bare_forward_refuses_iterations_out_of_range(device, r):
    with pytest.raises(RuntimeError, match="r is out of range"):
        OPERATORS[0](**{**operator_arguments(OPERATORS[0], device), "r": r})


@pytest.mark.parametrize("agreement", [-1, 3])
def test_the_bare_forward_refuses_an_unknown_agreement(device, agreement):
    with pytest.raises(RuntimeError, match="agreement is out of range"):
        OPERATORS[0](**{**operator_arguments(OPERATORS[0], device), "agreement": agreement})


def test_the_bare_backward_refuses_the_gradient_of_no_query(device):
    with pytest.raises(RuntimeError, match="there is no query"):
        OPERATORS[1](**{**operator_arguments(OPERATORS[1], device), "query": None})


def test_the_bare_backward_refuses_broadcast_sums(device):
    good = operator_arguments(OPERATORS[1], device)
    with pytest.raises(RuntimeError, match="sums must be contiguous"):
        OPERATORS[1](**{**good, "sums": good["sums"][:1].expand(B, 3, J, D)})
