"""The recipe, and `capsroute train` on one process."""

import itertools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import digits
import numpy as np
import pytest
import torch
from digits import QUICK, complaint, metrics, output, train, trainer

from capsroute.cli import main
from capsroute.data import sources
from capsroute.training import load_run, loop, memory, recipe, runs

pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")


@pytest.mark.parametrize("steps", [1, 2, 7, 80, 469])
def test_every_step_learns_and_the_rate_ends_at_zero(steps):
    *factors, after = (loop.lr_factor(step, steps) for step in range(steps + 1))
    assert (max(factors) == 1, after) == (steps >= 2 * loop.WARMUP_STEPS, 0)
    assert min(factors) > 0
    assert all(factor <= (step + 1) / loop.WARMUP_STEPS for step, factor in enumerate(factors))


def test_each_epoch_takes_every_image_once_in_a_new_order():
    first, second = (torch.cat([rows for rows, _ in trainer(model="cnn").plan(e)]) for e in (1, 2))
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(21))
    assert not torch.equal(first, second)


def test_held_out_images_are_not_trained_on():
    split = sources.Split(torch.arange(50).view(50, 1, 1, 1), torch.arange(50))
    kept, held = sources.hold_out(split, 10)
    assert len(held.labels) == 10
    assert sorted(kept.labels.tolist() + held.labels.tolist()) == list(range(50))
    assert all(torch.equal(part.images.flatten(), part.labels) for part in (kept, held))


@pytest.mark.parametrize("model", ["capsnet", "convcaps", "cnn"])
def test_run_holds_metrics_and_the_last_weights(model, capsys):
    options = f"--model {model} --epochs 2 --lr 0.001 --routing-iterations 2 --validation 3"
    printed = output(capsys, f"train {' '.join(QUICK)} {options} --out run")
    run = load_run("run")
    assert printed == {"run": "run", "epochs": run.metrics}
    keys = ["epoch", "train_loss", "test_accuracy", "validation_accuracy", "seconds"]
    assert [list(line) for line in run.metrics] == [keys] * 2
    assert run.metrics[1]["train_loss"] < run.metrics[0]["train_loss"]
    assert model == "cnn" or run.model.class_capsules.r == 2
    assert output(capsys, "evaluate run --device cpu")["accuracy"] == metrics("run")[1][keys[2]]
    assert not Path("run", runs.CHECKPOINT).exists()


def test_seed_decides_the_run_and_each_gets_a_fresh_folder():
    for seed in "001":
        assert train(f"--model cnn --dropout 0.5 --seed {seed}") == 0
    first, again, other = (Path(f"runs/{n}/model.safetensors").read_bytes() for n in "123")
    assert first == again != other
    assert metrics("runs/1") != metrics("runs/3")


def test_options_that_the_data_cannot_meet(capsys):
    assert "leaves none of the 21" in complaint(capsys, train("--validation 21"))
    assert "sides of at least 17" in complaint(capsys, train("--image-size 16x20"))
    assert "give a smaller --image-size" in complaint(capsys, train("--image-size 3000"))
    assert not Path("runs").exists()


def test_a_batch_whose_activations_would_not_fit_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 1.2e9)
    assert "give a smaller --batch-size" in complaint(
        capsys, train("--image-size 64 --batch-size 21")
    )
    monkeypatch.setattr(loop.Trainer, "epoch", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train("--image-size 64 --batch-size 1")


@pytest.mark.parametrize(("images", "epochs"), [(60_000, 5), (12_800, 5), (800, 72), (21, 500)])
def test_a_small_set_gets_enough_steps(images, epochs):
    assert recipe.enough_epochs(images, 128) == epochs


def test_many_short_epochs_are_all_measured_but_not_all_stored(capsys, monkeypatch):
    monkeypatch.setattr(recipe, "FEWEST_STEPS", 30)
    # Each look at the clock takes a second.
    monkeypatch.setattr(
        "capsroute.cli.train.time", SimpleNamespace(monotonic=itertools.count().__next__)
    )
    assert (
        main(["train", "--data", "digits.npz", "--model", "cnn", "--device", "cpu", "--out", "run"])
        == 0
    )
    assert re.findall(r"Epoch (\d+)", capsys.readouterr().out) == ["1", "10", "19", "28", "30"]
    assert [line["epoch"] for line in metrics("run")] == list(range(1, 31))


LOOKS = {"bright": lambda x: 255 - x, "dim": lambda x: x // 16, "flat": lambda x: 170 + x // 20}


@pytest.mark.parametrize("look", LOOKS)
def test_a_capsnet_learns_whatever_the_brightness_and_contrast(look, capsys):
    images, labels = digits.sample().train.only(digits.sample().train.labels < 3)
    np.savez("looks.npz", x=LOOKS[look](images[:400, 0, 5:22, 5:22].numpy()), y=labels[:400])
    printed = output(capsys, "train --data looks.npz --epochs 4 --batch-size 20 --device cpu")
    assert printed["epochs"][-1]["test_accuracy"] > 0.85


def test_a_run_that_predicts_one_class_says_so(capsys):
    digits.save(x_test=digits.arrays()["x_test"][[0] * 13])
    assert train("--model cnn") == 0
    assert "the model predicts one class" in capsys.readouterr().err


def test_tensorboard_gets_each_step_each_epoch_and_reconstructions(capsys, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert train("--tensorboard --epochs 2 --out run") == 0
    log = events.EventAccumulator("run/tensorboard").Reload()
    losses, lines = log.Scalars("loss"), metrics("run")
    assert [point.step for point in losses] == [1, 2, 3, 4, 5, 6]
    assert np.average([point.value for point in losses[:3]], weights=[8, 8, 5]) == pytest.approx(
        lines[0]["train_loss"]
    )
    assert [point.value for point in log.Scalars("accuracy/test")] == pytest.approx(
        [line["test_accuracy"] for line in lines]
    )
    assert [(image.step, image.height) for image in log.Images("reconstructions")] == [
        (3, 34),
        (6, 34),
    ]
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in complaint(capsys, train("--tensorboard"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_run_learns_alike_and_loads(backend, monkeypatch):
    compile_, calls = torch.compile, []

    def whole_graph(model, **options):
        calls.append(model)
        return compile_(model, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", whole_graph)
    options = "--batch-size 7 --lr 1e-4 --out"
    assert train(f"{options} plain") == train(f"{options} compiled --compile") == 0
    plain, compiled = (load_run(run).metrics[0]["train_loss"] for run in ("plain", "compiled"))
    assert compiled == pytest.approx(plain, rel=1e-3)
    assert len(calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [False, True])
def test_no_step_on_a_gpu_waits_for_the_host(amp):
    on_gpu = trainer("cuda", amp=amp, batch_size=4)
    steps = list(enumerate(on_gpu.plan(1)))
    for number, step in steps:
        on_gpu.step(number, *step)
    assert on_gpu.full_step.is_recorded()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [on_gpu.step(number, *step) for number, step in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.gpu
def test_a_run_on_a_gpu_learns_the_sample_and_opens_on_the_cpu(capsys):
    printed = output(capsys, "train --data sample --epochs 2 --device cuda --amp --out run")
    assert (accuracy := printed["epochs"][-1]["test_accuracy"]) > 0.9
    on_cpu = output(capsys, "evaluate run --device cpu")["accuracy"]
    assert on_cpu == pytest.approx(accuracy, abs=0.01)


@pytest.mark.slow
def test_two_epochs_on_the_sample_pass_90_percent(capsys):
    assert output(capsys, "train --data sample --epochs 2")["epochs"][-1]["test_accuracy"] > 0.9
