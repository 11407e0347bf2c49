"""Nothing is lost: interruptions, full disks, taken folders, and runs stored by older versions."""

import errno
import itertools
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import digits
import pytest
import torch
from digits import QUICK, assert_same_run, complaint, metrics, train
from harness import ROOT

from capsroute import files, models
from capsroute.cli import main
from capsroute.errors import UserError
from capsroute.training import load_run, loop, runs

STORED = ROOT / "tests/stored"
CNN = "--model cnn --dropout 0.3 --validation 2 --epochs 2"
pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")


def resume(options="--out run"):
    return main(["train", "--resume", "--device", "cpu", *options.split()])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Killed(BaseException):
    pass


def stop_in_second_epoch(options, error=KeyboardInterrupt):
    step = loop.Trainer.step

    def stopping(trainer, number, *rest):
        if number > trainer.steps_per_epoch:
            raise error
        return step(trainer, number, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Trainer, "step", stopping)
        return train(options)


def test_resumed_capsnet_has_the_same_bits(capsys):
    options = "--epochs 2 --dropout 0.3 --out"
    assert stop_in_second_epoch(f"{options} run") == 130
    assert capsys.readouterr().err.endswith(": capsroute train --resume --out run\n")
    assert load_run("run").epoch == 1
    assert resume() == train(f"{options} whole") == 0
    assert_same_run("run", "whole")


@pytest.mark.parametrize("renamed", [False, True])
def test_resume_after_a_kill_at_every_write(renamed, monkeypatch):
    """The process ends just before or after a file takes its name, and cleans nothing up."""
    assert train(f"{CNN} --out whole") == 0
    replace = Path.replace
    for fatal in range(7):
        writes = itertools.count()

        def dying(partial, path, fatal=fatal, writes=writes):
            if next(writes) < fatal:
                return replace(partial, path)
            replace(partial, path) if renamed else os.truncate(partial, 9)
            raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            patch.setattr(Path, "unlink", lambda *_, **__: None)
            with pytest.raises(Killed):
                train(f"{CNN} --out run")
        assert train(f"{CNN} --out run --resume") == 0
        assert_same_run("run", "whole")
        assert sorted(os.listdir("run")) == sorted(os.listdir("whole"))
        shutil.rmtree("run")


def test_resume_after_real_signals():
    """Ctrl-C, then kill -9, each while epochs of a few milliseconds are being stored."""
    options = f"{CNN} --epochs 40"
    command = [sys.executable, "-um", "capsroute", "train", *QUICK, *options.split(), "--resume"]
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    # A shell's background job ignores SIGINT, and so would its children.
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    for sent, status, said in ((signal.SIGINT, 130, 1), (signal.SIGKILL, -9, 0)):
        with subprocess.Popen(command, env=env, preexec_fn=listen, **pipes) as process:
            next(line for line in process.stdout if line.startswith("Epoch"))
            process.send_signal(sent)
            errors = process.communicate()[1].splitlines()
        assert process.returncode == status
        assert ["--resume --out runs/1" in line for line in errors] == [True] * said
    assert len(metrics("runs/1")) < 40
    assert resume("") == train(f"{options} --out whole") == 0
    assert_same_run("runs/1", "whole")


def test_full_disk_keeps_the_last_checkpoint(capsys, monkeypatch):
    stop_in_second_epoch(f"{CNN} --out run")
    before, syncs = contents("run"), itertools.count()

    def fsync(_):
        # Resuming first writes the weights and the metrics again.
        if next(syncs) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        line = complaint(capsys, resume())
    assert "run/checkpoint.safetensors: No space left on device; run keeps its last good" in line
    assert contents("run") == before
    assert resume() == train(f"{CNN} --out whole") == 0
    assert_same_run("run", "whole")


def test_non_finite_loss_keeps_the_last_checkpoint(capsys, monkeypatch):
    stop_in_second_epoch(f"{CNN} --out run")
    before, loss = contents("run"), models.CNN.loss
    monkeypatch.setattr(models.CNN, "loss", staticmethod(lambda *args: torch.nan * loss(*args)))
    capsys.readouterr()
    assert "diverged in epoch 2" in complaint(capsys, resume())
    assert contents("run") == before


def test_diverged_weights_are_not_saved(capsys):
    assert "diverged in epoch 1" in complaint(capsys, train("--out run --lr 1e30"))
    assert "has finished no epoch" in complaint(capsys, main(["evaluate", "run"]))


@pytest.mark.parametrize("out", ["run", ".", "digits.npz", ". --resume"])
def test_nothing_is_overwritten(capsys, out):
    assert train(f"{CNN} --out run") == 0
    before = contents(".")
    assert "already in use" in complaint(capsys, train(f"--out {out}"))
    assert contents(".") == before


def test_resuming_a_finished_run_changes_nothing():
    assert train(f"{CNN} --out run") == 0
    before = contents("run")
    assert resume() == 0
    assert contents("run") == before


def test_resume_refuses_what_would_make_another_run(capsys):
    assert "no run to resume in run" in complaint(capsys, resume())
    stop_in_second_epoch(f"{CNN} --out run")
    capsys.readouterr()
    assert "started with --lr 0.003" in complaint(capsys, resume("--out run --lr 0.1"))
    with files.locked(Path("run"), wait=False):
        assert "in use by another process" in complaint(capsys, resume())
    os.rename("digits.npz", "moved.npz")
    digits.save(x_train=digits.arrays()["x_train"][::-1])
    assert "is not the data that run was started with" in complaint(capsys, resume())
    shutil.copytree("run", "copy")
    os.remove("copy/checkpoint.safetensors")
    assert "has lost its checkpoint" in complaint(capsys, resume("--out copy --data moved.npz"))
    assert resume("--out run --data moved.npz") == 0


@pytest.mark.parametrize("name", [runs.WEIGHTS, runs.CHECKPOINT, runs.DESCRIPTION, runs.METRICS])
def test_a_cut_file_is_named(name, capsys):
    stop_in_second_epoch(f"{CNN} --out run")
    os.truncate(f"run/{name}", os.path.getsize(f"run/{name}") // 2)
    capsys.readouterr()
    status = main(["evaluate", "run"]) if name in (runs.WEIGHTS, runs.METRICS) else resume()
    assert f"run/{name} is damaged" in complaint(capsys, status)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runs, "FORMAT", 2)
        assert train(f"{CNN} --out run") == 0
    with pytest.raises(UserError, match="has format 2"):
        load_run("run")


@pytest.fixture
def stored():
    shutil.copytree(STORED / "format-1", "old")
    packed = Path("old/capsnet/model.safetensors.xz")
    packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return json.loads(Path("old/expected.json").read_text())


@pytest.mark.parametrize("model", ["capsnet", "cnn"])
def test_format_1_gives_the_lengths_that_it_gave(model, stored):
    run = load_run(f"old/{model}")
    assert (run.epoch, run.classes, run.model.training) == (1, list(range(10)), False)
    side = run.model.image_shape[1]
    image = digits.sample().test.images[:1, :, 8 : 8 + side, 8 : 8 + side] / 255
    expected = torch.tensor([stored[model]])
    torch.testing.assert_close(run.model(image).lengths, expected, rtol=1e-3, atol=0)


def test_format_1_resumes(stored):
    assert resume("--out old/cnn --data old/patches.npz") == 0
    assert metrics("old/cnn")[1]["train_loss"] == pytest.approx(stored["second_loss"], rel=1e-5)
