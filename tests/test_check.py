"""The check passes sound kernels, and its tolerance catches the usual mistakes."""

import math

import emulator
import pytest
import torch
from harness import run_script

from capsroute import check
from capsroute.check import Case
from capsroute.ops import reference, votes
from capsroute.ops.backend import CPU, OPERATORS


def test_every_path_passes(device):
    outcomes = list(check.check(device))
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    assert {outcome.case for outcome in outcomes} == {
        *check.CASES,
        *check.MAP_CASES,
        *check.SQUASH_CASES,
    }
    if device == "cpu":
        assert {outcome.path for outcome in outcomes} == {*CPU.paths(), "maps", "squash"}


def test_the_cuda_paths_pass_when_emulated(monkeypatch):
    with emulator.active(limits=emulator.GPUS["sm_90"]):
        monkeypatch.setattr(check, "CASES", (*check.CASES[2::9], check.CASES[-1]))
        outcomes = list(check.check())
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    assert {outcome.path for outcome in outcomes} == {
        *emulator.EmulatedBackend().paths(),
        "layer kernel",
        "maps",
        "squash",
    }


def test_a_wrong_gradient_fails_and_the_instruction_set_is_restored(monkeypatch):
    backward, before = OPERATORS["route_backward"], CPU.module.instruction_set()
    monkeypatch.setitem(OPERATORS, "route_backward", lambda *a: [g * 1.01 for g in backward(*a)])
    outcome = next(check.check())
    assert (outcome.passed, outcome.tensor) == (False, "grad_u_hat")
    assert CPU.module.instruction_set() == before


def test_a_device_without_a_kernel_is_an_error():
    with pytest.raises(RuntimeError, match="no kernel for meta"):
        next(check.check("meta"))


@pytest.mark.parametrize(
    "mistake",
    [
        {"r": 2},
        {"leaky": True},
        {"detach": True},
        {"softmax_over": "inputs"},
        {"agreement": "unit"},
        {"scale": 1.7},
        {"accumulate": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tolerance_tells_variants_apart(mistake, dtype):
    tensors = Case((2, 30, 5, 8), dtype=dtype).tensors()
    results = check.run(tensors, backend="reference", **mistake)
    assert max(check.Expected(tensors).shares(results).values()) > 1


def test_the_tolerance_sees_an_epsilon_in_squash(monkeypatch):
    def with_epsilon(s):
        squares = (s * s).sum(-1, keepdim=True)
        return squares / (1 + squares) * s / (squares + 1e-8).sqrt()

    tensors = Case((2, 30, 5, 8), scale=1e-3).tensors()
    expected = check.Expected(tensors)
    monkeypatch.setattr(reference, "squash", with_epsilon)
    assert expected.shares(check.run(tensors, backend="reference"))["v"] > 1


def test_float64_is_not_allowed_the_error_of_float32():
    tensors = Case((2, 30, 5, 8), dtype=torch.float64).tensors()
    expected = check.Expected(tensors)
    assert expected.shares({"v": expected.exact["v"].float().double()})["v"] > 1


def test_nan_and_a_wrong_shape_fail():
    expected = check.Expected(Case((1, 30, 5, 8)).tensors())
    v = expected.exact["v"]
    assert expected.shares({"v": v * math.nan}) == expected.shares({"v": v[0]}) == {"v": math.inf}


def test_one_wrong_row_among_many_fails():
    tensors = Case((16, 500, 10, 16), dtype=torch.bfloat16, scale=0.05).tensors()
    expected, results = check.Expected(tensors), check.run(tensors, backend="native")
    assert max(expected.shares(results).values()) <= 1
    results["grad_u_hat"][3, 7, 2] = 0
    assert expected.shares(results, each_row=False)["grad_u_hat"] <= 1
    assert expected.shares(results)["grad_u_hat"] > 1


def _allow_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True


def _allow_tf32_by_the_newer_setting():
    torch.backends.cuda.matmul.fp32_precision = "tf32"


@pytest.mark.parametrize(
    "loosen",
    [
        _allow_tf32,
        _allow_tf32_by_the_newer_setting,
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["allow_tf32", "fp32_precision", "medium"],
)
def test_the_check_multiplies_in_full_precision_whatever_the_user_set(device, monkeypatch, loosen):
    def settings():
        libraries = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
        return tuple(library.fp32_precision for library in libraries)

    seen, form = set(), votes.form
    monkeypatch.setattr(votes, "form", lambda *xs: seen.add((xs[0].dtype, settings())) or form(*xs))
    with check.full_precision():  # which undoes `loosen` for the other tests
        loosen()
        chosen = settings()
        check._expected.cache_clear()
        shares = check.errors(Case((37, 150, 10, 16), E=8), device)
        assert settings() == chosen != ("ieee", "ieee")
    assert max(shares.values()) <= 1
    assert {used for dtype, used in seen if dtype == torch.float32} == {("ieee", "ieee")}


def test_the_check_leaves_an_inherited_precision_inherited():
    script = """
import capsroute.check
torch.backends.fp32_precision = "tf32"
with capsroute.check.full_precision():
    pass
torch.backends.fp32_precision = "ieee"
print(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""
    assert run_script(script) == ["ieee", "ieee"]
