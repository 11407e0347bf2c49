"""The captured step against the ordinary one: on a GPU, and replayed from a tape on the CPU."""

import warnings

import digits
import pytest
import torch
from conftest import GPU
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from capsroute.ops import clocks, methods
from capsroute.ops.backend import BACKENDS
from capsroute.training import graph, precision

pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")
# The 21 images make five full batches and a short one.
RECIPE = dict(batch_size=4, epochs=2, dropout=0.3)


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


class Tape(TorchDispatchMode):
    """As in a CUDA graph, each operator keeps its numbers and its tensors' addresses for good."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator != torch.ops.aten._local_scalar_dense.default, "the host reads a value"
        for x in tensors_in(arguments, keywords):
            storage = x.untyped_storage()
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = operator(*arguments, **(keywords or {}))
        if operator.namespace != "profiler" and not operator.is_view:
            self.calls.append((operator, arguments, keywords or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, keywords, result in self.calls:
            found = operator(*arguments, **keywords)
            for old, new in zip(tensors_in(result), tensors_in(found), strict=True):
                if old is not new:
                    old.detach().copy_(new)


class TapeRecorder:
    replays = 0

    def rehearse(self, call):
        return call()

    def record(self, call):
        tape, random_state = Tape(), torch.get_rng_state()
        try:
            with tape:
                result = call()
        finally:
            # A capture does none of its work.
            torch.set_rng_state(random_state)
            for storage, copy in tape.before.values():
                storage.copy_(copy)

        def replay():
            self.replays += 1
            tape.replay()
            return result

        return replay


@pytest.fixture(params=["cpu", GPU])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graph, "recorder_for", lambda _: TapeRecorder())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with methods.forced("patches", "spectral", "kernel"), warnings.catch_warnings():
        warnings.filterwarnings("error", "training goes on")
        yield request.param


def outcome(trainer, *epochs):
    return [trainer.epoch(epoch)["train_loss"] for epoch in epochs], trainer.state()


def ordinary(device, **recipe):
    trainer = digits.trainer(device, **recipe)
    trainer.full_step = None
    return outcome(trainer, 1, 2)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16], ids=str)
def test_replays_follow_the_batches_the_dropout_and_the_schedule(device, half, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: half == torch.bfloat16)
    # Half-precision convolutions of CapsNet's size are slow on a CPU.
    recipe = dict(
        RECIPE, amp=half is not None, model="cnn" if half and device == "cpu" else "capsnet"
    )
    trainer = digits.trainer(device, **recipe)
    assert_same(outcome(trainer, 1, 2), ordinary(device, **recipe))
    assert trainer.full_step.is_recorded()
    assert device != "cpu" or trainer.full_step.recorder.replays == 2 * 5 - 3


def test_a_resumed_run_is_recorded_again_and_ends_the_same(device):
    recipe = dict(RECIPE, model="cnn")
    first, second = (digits.trainer(device, **recipe) for _ in range(2))
    losses, state = outcome(first, 1)
    second.restore({name: x.cpu() for name, x in state.items()})
    more, state = outcome(second, 2)
    assert second.full_step.is_recorded()
    assert_same((losses + more, state), ordinary(device, **recipe))


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_capture_that_fails_gives_one_warning_and_the_same_run(device, when):
    recipe = dict(RECIPE, model="cnn")
    trainer = digits.trainer(device, **recipe)
    first, last = trainer.model.layers[0], trainer.model.layers[-1]

    def look(x):
        x.sum().item()

    if when == "forward":
        last.register_forward_hook(lambda _, x, y: look(y))
    else:
        first.weight.register_hook(look)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        found = outcome(trainer, 1, 2)
    assert len(caught) == 1
    assert not trainer.full_step.is_recorded()
    assert_same(found, ordinary(device, **recipe))


def test_train_lets_the_methods_race_and_names_the_winners(monkeypatch, capsys):
    # The CPU stands in for a GPU whose only challenger, the layer's kernel, is the faster.
    monkeypatch.setattr(methods, "RESULTS", {})
    times = iter(range(99, 0, -10))
    monkeypatch.setattr(clocks, "best_seconds", lambda *_: next(times))
    monkeypatch.setattr(BACKENDS["cpu"], "is_gpu", True)
    monkeypatch.setattr(BACKENDS["cpu"], "fuses_layer", False)
    monkeypatch.setattr("capsroute.layers.convolution.on_gpu.can_take", lambda *_: False)
    monkeypatch.setattr("capsroute.ops.margin.suit_kernels", lambda *_: False)
    assert digits.train("--epochs 2") == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "won" in line)
    assert line == "For the layer of float32 [8, 32, 8], kernel won: products 99 s, kernel 89 s"
    assert not torch.backends.cudnn.benchmark
