"""`capsroute info`, `check` and `bench`, and how every command meets a mistake."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from harness import ROOT

from capsroute import check, cli, dynamic_routing
from capsroute.bench import contenders, timing
from capsroute.cli import main
from capsroute.ops import routing
from capsroute.ops.backend import CPU


def test_info_names_the_kernel_in_use(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"] == torch.__version__
    assert facts["cpu"]["instruction_set"] == CPU.module.instruction_set()


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(check, "CASES", check.CASES[:2])


def test_check_passes(few_cases, capsys):
    assert main(["check", "--device", "cpu", "--json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    others = {"maps": len(check.MAP_CASES), "squash": len(check.SQUASH_CASES)}
    assert cases == dict.fromkeys(CPU.paths(), 2) | others


def test_check_fails_on_a_wrong_kernel(few_cases, capsys, monkeypatch):
    route = routing.route_fused
    monkeypatch.setattr(routing, "route_fused", lambda options, u_hat: route(options, 1.01 * u_hat))
    assert main(["check", "--device", "cpu"]) == 1
    assert str(check.CASES[0]) in capsys.readouterr().out


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(timing, "keep_pages", lambda: True)


def test_bench_shows_each_kind_in_each_pass(capsys, monkeypatch):
    monkeypatch.setattr(contenders, "compile_apart", lambda function: function)
    monkeypatch.setitem(contenders.ROUNDS, "cpu", 2)
    assert main(["bench", "--shape", "2,9,3,4", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    for row in ("capsroute", "Tutorial loop", "Best eager", "torch.compile", "Peak memory"):
        assert out.count(row) == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("dance", "invalid choice"),
        ("bench --shape 1,2,3", "B,I,J,D"),
        ("bench --shape 1,2,0,4", "at least 1"),
        ("bench --shape 99999,99999,999,999 --device cpu", "out of memory"),
        ("check --device cuda:99", "no 'cuda:99' here"),
        ("train --epochs 0", "--epochs"),
        ("train --lr nan", "--lr"),
        ("train --dropout 1", "--dropout"),
        ("train --image-size 3by4", "--image-size"),
        ("train --init nowhere", "is not a run folder"),
        ("train --data nowhere", "--data nowhere"),
        ("train --data sample --out /dev/null/run", "Not a directory"),
    ],
)
def test_a_mistake_gets_one_line(command, cause, capsys):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert cause in line
    assert not out.strip()


def test_a_kernel_that_runs_out_of_memory_gets_one_line(fused, capfd, monkeypatch):
    votes = torch.ones(1, device=fused.device).expand(2**50, 1, 4, 1)
    monkeypatch.setitem(cli.COMMANDS, "info", lambda *_: dynamic_routing(votes))
    assert main(["info"]) == 2
    *before, line = capfd.readouterr().err.splitlines()
    assert line == "capsroute: out of memory; try a smaller shape or batch"
    # An older torch itself logs every error that crosses its C interface.
    assert not before or (torch.__version__ < "2.13" and "Exception in aoti_torch" in before[0])


@pytest.mark.parametrize("start", ["-m capsroute", "capsroute"])
def test_ctrl_c_during_start_up_gets_one_line(start, tmp_path):
    # A torch that is interrupted as it loads, and a script like the one that pip makes.
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    (tmp_path / "capsroute").write_text("from capsroute.cli import main")
    done = subprocess.run(
        [sys.executable, *start.split(), "train", "--resume"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (130, "capsroute: interrupted\n")


def test_import_brings_in_only_torch():
    script = (
        "import sys, torch; before = set(sys.modules); import capsroute;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*new - sys.stdlib_module_names - {'torch'}, 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "capsroute False\n"
