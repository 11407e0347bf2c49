"""The recipe, and `capsroute train` on one process."""

from pathlib import Path

import digits
import pytest
import torch
from digits import QUICK, complaint, metrics, output, train, trainer

from capsroute.data import sources
from capsroute.training import load_run, loop, runs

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


@pytest.mark.parametrize("model", ["capsnet", "cnn"])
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
    digits.save(**{key: x[:, :16] for key, x in digits.arrays().items() if "x" in key})
    line = complaint(capsys, train())
    assert "digits.npz are too small" in line
    assert "at least 17 pixels" in line
    assert not Path("runs").exists()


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
