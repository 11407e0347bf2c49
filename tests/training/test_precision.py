"""`--amp`: bfloat16, or float16 with a scaled loss on a GPU that lacks it."""

import pytest
import torch
from digits import trainer

from capsroute.training import precision

pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")


@pytest.fixture
def no_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)


def test_amp_computes_in_bfloat16_and_keeps_float32_weights():
    plain, mixed = trainer(), trainer(amp=True)
    seen = []
    mixed.model.primary.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    losses = [t.step(0, *t.plan(1)[0]) for t in (plain, mixed)]
    assert seen == [torch.bfloat16]
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
    assert {x.dtype for x in mixed.state().values()} == {torch.float32}


@pytest.mark.parametrize(("capability", "has"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_a_gpu_has_bfloat16_from_capability_8(monkeypatch, capability, has):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert precision.has_bfloat16(torch.device("cuda", 0)) == has


def test_float16_keeps_gradients_that_would_underflow(no_bfloat16):
    def first_moment(one, weight):
        one.learn(*one.batch(*one.plan(1)[0]), weight=weight)
        return one.state()["exp_avg/layers.0.weight"] / weight

    mixed, seen = trainer(model="cnn", amp=True), []
    mixed.model.layers.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    # Both in float16, whose rounding alone can change which pixel a pooling takes.
    moment, expected = first_moment(mixed, 1e-6), first_moment(trainer(model="cnn", amp=True), 1e-2)
    assert seen == [torch.float16]
    assert (moment - expected).norm() < 0.05 * expected.norm()


def test_a_step_that_overflows_is_skipped_and_its_scale_is_resumed(no_bfloat16):
    first = trainer(model="cnn", amp=True)
    batch = first.batch(*first.plan(1)[0])
    first.learn(*batch)
    before = {name: x.clone() for name, x in first.state().items()}
    first.learn(*batch, weight=1e6)
    after = first.state()
    assert after["scaler/scale"] == before["scaler/scale"] / 2
    assert all(torch.equal(after[n], before[n]) for n in before if not n.startswith("scaler/"))

    resumed = trainer(model="cnn", amp=True)
    resumed.restore(after)
    for one in (first, resumed):
        one.learn(*batch)
    torch.testing.assert_close(resumed.state(), first.state(), rtol=0, atol=0)


def test_a_run_moves_between_gpus_with_and_without_bfloat16(monkeypatch):
    state = None
    for has in (True, False, True):
        monkeypatch.setattr(precision, "has_bfloat16", lambda device, has=has: has)
        one = trainer(model="cnn", amp=True)
        if state:
            one.restore(state)
        assert one.step(0, *one.plan(1)[0]).isfinite()
        state = one.state()
        assert ("scaler/scale" in state) != has
    assert state["step/layers.0.weight"] == 3
