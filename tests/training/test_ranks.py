"""`capsroute train` under torchrun."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from digits import QUICK, metrics, train, trainer
from harness import ROOT
from safetensors.torch import load_file

from capsroute import cli
from capsroute.training import runs

pytestmark = pytest.mark.usefixtures("in_a_folder_with_digits")


def torchrun(options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [
        sys.executable,
        *launch.split(),
        "-m",
        "capsroute",
        "train",
        *QUICK,
        *options.split(),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_two_ranks_take_the_steps_that_one_takes():
    """Batches of 5 are shared as 3 and 2, the last as 1 and none, and the test set as 7 and 6."""
    options = "--batch-size 5 --lr 1e-5"
    assert train(f"{options} --out one") == 0
    result = torchrun(f"{options} --json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["run"] == "runs/1"
    assert os.listdir("runs") == ["1"]
    assert metrics("runs/1")[0] == pytest.approx(metrics("one")[0], rel=1e-5)
    start = dict(trainer().model.named_parameters())
    one, two = (load_file(f"{run}/model.safetensors") for run in ("one", "runs/1"))
    for name in start:
        assert (two[name] - one[name]).norm() < 0.01 * (one[name] - start[name]).norm(), name


@pytest.mark.slow
def test_two_ranks_resume_and_refuse_together(monkeypatch):
    with monkeypatch.context() as patch:
        record = runs.record
        patch.setattr(runs, "record", lambda *args: (record(*args), sys.exit()))
        with pytest.raises(SystemExit):
            train("--model cnn --epochs 2 --out run")
    refused = torchrun("--out run")
    assert refused.returncode
    assert refused.stderr.count("capsroute: run is already in use") == 1
    assert torchrun("--epochs 2 --out run --resume").returncode == 0
    assert train("--model cnn --epochs 2 --out whole") == 0
    assert metrics("run")[1] == pytest.approx(metrics("whole")[1], rel=1e-4)


@pytest.mark.parametrize("options", [[], ["--device", "cuda"]], ids=["default", "named"])
def test_a_rank_makes_only_its_own_gpu_current(monkeypatch, options):
    for name, value in dict(WORLD_SIZE=8, LOCAL_WORLD_SIZE=4, RANK=6, LOCAL_RANK=2).items():
        monkeypatch.setenv(name, str(value))
    current, used = [], []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setitem(cli.COMMANDS, "train", lambda arguments, _: used.append(arguments.device))
    assert cli.main(["train", *options]) == 0
    assert current == used == [torch.device("cuda", 2)]
