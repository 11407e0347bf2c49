"""The result files, and the figures that are published from them."""

import pytest
import torch

from benchmarks import ratios, results_file, tables
from benchmarks.results_file import ResultFile
from capsroute.bench import report
from scripts import gpu_check


@pytest.fixture
def put_in_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(results_file, "RESULTS", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return lambda name: monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)


def test_speedup_is_over_the_fastest_plain_contender():
    seconds = {"ours": 2, "ours/graph": 1, "read": 1, "compile/a": 9, "compile/b": 8, "eager/a": 7}
    figures = {name: {"median": s} for name, s in seconds.items()}
    assert (ratios.speedup(figures), ratios.speedup(figures, graphs=False)) == (7, 3.5)
    assert report.best_of_each_kind(figures)["compile"]["median"] == 8


def test_speedup_is_by_the_time_that_a_user_waits():
    figures = {"ours": {"median": 3, "wall": 5}, "compile/a": {"median": 3, "wall": 4}}
    assert ratios.speedup(figures) == 0.8


def test_published_tables_are_those_of_the_result_files():
    assert tables.PAGE.read_text() == tables.page(), "run python -m benchmarks.tables"


def test_another_commit_replaces_and_relabels_only_what_it_measures(put_in_gpu):
    put_in_gpu("NVIDIA H100")
    for commit, name in [("old", "a"), ("old", "b"), ("new", "b")]:
        ResultFile("cuda", commit=commit).record(name, {"median": 1.23456e-5})
    entries = results_file.published()["nvidia-h100.json"]["entries"]
    assert {name: entry["commit"] for name, entry in entries.items()} == {"a": "old", "b": "new"}
    assert entries["a"]["figures"] == {"median": 1.235e-5}


def test_another_gpu_gets_a_file_of_its_own(put_in_gpu):
    put_in_gpu("NVIDIA H100")
    first = ResultFile("cuda", commit="a")
    first.record("training", {"median": 1.0})
    before = first.path.read_bytes()
    put_in_gpu("Tesla T4")
    ResultFile("cuda", commit="a").record("training", {"median": 9.0})
    with pytest.raises(SystemExit, match="holds figures of NVIDIA H100, not Tesla T4"):
        ResultFile("cuda", first.path)
    assert list(results_file.published()) == ["nvidia-h100.json", "tesla-t4.json"]
    assert first.path.read_bytes() == before


def test_gpu_check_goes_on_after_a_failure(put_in_gpu, tmp_path, monkeypatch):
    put_in_gpu("Tesla T4")
    stages = {"build": ["false"], "plans": ["sleep", "60"], "training": ["echo", "done"]}
    monkeypatch.setattr(gpu_check, "stages", lambda *_: {n: {n: c} for n, c in stages.items()})
    options = ["--logs", str(tmp_path), "--commit", "abc", "--limit", "2"]
    monkeypatch.setattr("sys.argv", ["gpu_check", *stages, *options])
    assert gpu_check.main() == 1
    recorded = tables.figures_of(results_file.published()["tesla-t4.json"])
    statuses = [recorded[f"stage:{name}"]["status"] for name in stages]
    assert statuses == ["failed", "timed out", "passed"]
    assert not results_file.timed()
