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
from harness import ROOT, linux_only, run_script

from capsroute import files, models
from capsroute.cli import main
from capsroute.errors import UserError
from capsroute.training import description, load_run, loop, runs, tensor_files

STORED = ROOT / "tests/stored"
CNN = "--model cnn --dropout 0.3 --validation 2 --epochs 2"
pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")


def resume(options="--out run"):
    return main(["train", "--resume", "--device", "cpu", *options.split()])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def lose_second_half(path, zeros=False):
    size = os.path.getsize(path)
    os.truncate(path, size // 2)
    os.truncate(path, size if zeros else size // 2)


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


@pytest.mark.parametrize("options", ["", "--model cnn --batch-size 21"], ids=["steps", "one step"])
def test_diverged_weights_are_not_saved(capsys, options):
    assert "diverged in epoch 1" in complaint(capsys, train(f"--out run --lr 1e30 {options}"))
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
        assert "in use by another process; if none is running, remove run/.lock" in complaint(
            capsys, resume()
        )
    os.rename("digits.npz", "moved.npz")
    digits.save(x_train=digits.arrays()["x_train"][::-1])
    assert "is not the data that run was started with" in complaint(capsys, resume())
    shutil.copytree("run", "copy")
    os.remove("copy/checkpoint.safetensors")
    assert "has lost its checkpoint" in complaint(capsys, resume("--out copy --data moved.npz"))
    assert resume("--out run --data moved.npz") == 0


@pytest.mark.parametrize("name", [runs.WEIGHTS, runs.CHECKPOINT, runs.DESCRIPTION])
@pytest.mark.parametrize("zeros", [False, True], ids=["cut", "zeros"])
def test_a_file_that_lacks_its_second_half_is_named_and_replaces_nothing(name, zeros, capsys):
    stop_in_second_epoch(f"{CNN} --out run")
    lose_second_half(f"run/{name}", zeros)
    before = contents("run")
    capsys.readouterr()
    status = main(["evaluate", "run"]) if name == runs.WEIGHTS else resume()
    assert f"run/{name} is damaged" in complaint(capsys, status)
    assert contents("run") == before


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_without_its_tensor_files_is_not_resumed(capsys, finished):
    (train if finished else stop_in_second_epoch)(f"{CNN} --out run")
    for path in Path("run").glob("*.safetensors"):
        path.unlink()
    before = contents("run")
    capsys.readouterr()
    assert "has lost its checkpoint" in complaint(capsys, resume())
    assert contents("run") == before


def test_cut_metrics_stop_nothing(capsys):
    stop_in_second_epoch(f"{CNN} --out run")
    lose_second_half("run/metrics.jsonl")
    assert main(["evaluate", "run"]) == resume() == 0
    assert [line["epoch"] for line in metrics("run")] == [1, 2]
    lose_second_half("run/metrics.jsonl")
    assert resume() == main(["report", "run"]) == 0
    assert "of its 2 epochs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"epochs": 2', '"epochs": 9', "has been edited: its epochs is not that of"),
        ('"batch_size": 8', '"batch_size": 0', "batch_size must be a whole number"),
        ('"lr": 0.003', '"lr": "fast"', "lr must be a positive number"),
        ('"model": "cnn"', '"model": "vit"', "model must be one of capsnet, convcaps, cnn"),
        ('"classes": 10', '"classes": 11', "does not match its classes"),
        ('"config": {', '"config": {"depth": 3,', "has been edited: its config"),
        ('"recipe"', '"recipes"', "is damaged"),
    ],
)
def test_an_edited_description_gets_one_line(capsys, old, new, cause):
    stop_in_second_epoch(f"{CNN} --out run")
    path = Path("run/run.json")
    path.write_text(path.read_text().replace(old, new))
    capsys.readouterr()
    assert cause in complaint(capsys, resume())


def test_an_edited_model_header_builds_no_model(monkeypatch):
    assert train("--out run") == 0
    tensors, fields = tensor_files.read(path := Path("run/model.safetensors"))
    fields["config"]["image_shape"] = [1, 90_000, 90_000]
    tensor_files.write(path, tensors, fields)
    with pytest.raises(UserError, match=r"is damaged.*size mismatch"):
        load_run("run")


@linux_only
def test_saving_makes_no_copy_of_the_tensors(tmp_path):
    (grown,) = run_script(f"""
import pathlib, resource
from capsroute.training import tensor_files
tensors = {{str(k): torch.ones(10**7) for k in range(4)}}
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
tensor_files.write(pathlib.Path("{tmp_path}/file"), tensors, {{}})
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
""")
    assert int(grown) < 10e6


@pytest.mark.parametrize("again", ["", "--resume"])
def test_a_run_that_ran_out_of_memory_at_once_may_start_again_with_a_smaller_batch(
    capsys, monkeypatch, again
):
    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "step", lambda *_: torch.empty(2**60))
        assert "try a smaller --batch-size" in complaint(capsys, train(f"{CNN} --out run"))
    assert train(f"{CNN} --out run --batch-size 4 {again}") == 0
    assert train(f"{CNN} --out whole --batch-size 4") == 0
    assert_same_run("run", "whole")


def test_another_programs_run_json_is_not_overwritten(capsys):
    Path("run").mkdir()
    Path("run/run.json").write_text("{}")
    assert "already in use" in complaint(capsys, train("--out run"))


@pytest.mark.parametrize("finished", [False, True])
def test_moved_data_is_remembered(finished, capsys):
    (train if finished else stop_in_second_epoch)(f"{CNN} --out run")
    os.rename("digits.npz", "moved.npz")
    assert resume() == main(["evaluate", "run"]) == 2
    assert capsys.readouterr().err.count("give its new place with --data") == 2
    assert resume("--out run --data moved.npz") == main(["evaluate", "run"]) == resume() == 0


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(description, "FORMAT", 3)
        assert train(f"{CNN} --out run") == 0
    with pytest.raises(UserError, match="has format 3"):
        load_run("run")


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    shutil.copytree(STORED / request.param, "old")
    packed = Path("old/capsnet/model.safetensors.xz")
    packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return json.loads(Path("old/expected.json").read_text())


@pytest.mark.parametrize("model", ["capsnet", "cnn"])
def test_each_format_gives_the_lengths_that_it_gave(model, stored):
    run = load_run(f"old/{model}")
    assert (run.epoch, run.classes, run.model.training) == (1, list(range(10)), False)
    side = run.model.image_shape[1]
    image = digits.sample().test.images[:1, :, 8 : 8 + side, 8 : 8 + side] / 255
    expected = torch.tensor([stored[model]])
    torch.testing.assert_close(run.model(image).lengths, expected, rtol=1e-3, atol=0)


def test_each_format_resumes(stored):
    assert resume("--out old/cnn --data old/patches.npz") == main(["evaluate", "old/cnn"]) == 0
    assert metrics("old/cnn")[1]["train_loss"] == pytest.approx(stored["second_loss"], rel=1e-5)


def test_each_format_refuses_zeros(stored, capsys):
    for path in ("old/cnn/checkpoint.safetensors", "old/capsnet/model.safetensors"):
        lose_second_half(path, zeros=True)
    assert "is damaged" in complaint(capsys, resume("--out old/cnn --data old/patches.npz"))
    assert "is damaged" in complaint(capsys, main(["evaluate", "old/capsnet"]))
