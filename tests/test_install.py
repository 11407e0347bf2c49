"""What setup.py builds, what it leaves out and why, and what the distributions hold."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import setuptools
import torch
from torch.utils import cpp_extension

ROOT = Path(__file__).parents[1]


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Run setup.py up to its call of setup(), beside a pretended torch and nvcc."""

    def run(torch_cuda, nvcc, **environment):
        if nvcc:
            wrapper = tmp_path / "bin" / "nvcc"
            wrapper.parent.mkdir()
            wrapper.write_text(f"#!/bin/sh\necho 'release {nvcc}, V0'; echo '#$ TOP=/kit/bin/..'\n")
            wrapper.chmod(0o755)
        made = {}
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], **environment})
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(setuptools, "setup", made.update)
        skipped = runpy.run_path("setup.py")["skipped"]
        return {extension.name: extension for extension in made["ext_modules"]}, skipped

    return run


@pytest.mark.parametrize(
    ("torch_cuda", "nvcc", "environment", "cause"),
    [
        (None, "13.0", {}, "has no CUDA"),
        ("13.0", None, {}, "no nvcc"),
        ("13.0", "12.4", {}, "nvcc 12.4 does not match torch's CUDA 13.0"),
        ("13.0", "13.0", {"CAPSROUTE_SKIP_CUDA": "1"}, "CAPSROUTE_SKIP_CUDA"),
    ],
)
def test_cuda_is_left_out_with_its_cause(configure, torch_cuda, nvcc, environment, cause):
    extensions, skipped = configure(torch_cuda, nvcc, **environment)
    assert (list(extensions), list(skipped)) == (["capsroute._cpu"], ["cuda"])
    assert cause in skipped["cuda"]
    assert "reinstall" in skipped["cuda"]


@pytest.mark.parametrize("asked", [{}, {"TORCH_CUDA_ARCH_LIST": "8.6"}])
def test_cuda_is_built_with_no_gpu_in_sight(configure, asked):
    extensions, skipped = configure("13.0", "13.2", **asked)
    assert not skipped
    assert "/kit/include" in extensions["capsroute._cuda"].include_dirs
    default = {"TORCH_CUDA_ARCH_LIST": "7.5;8.0;9.0+PTX"}
    assert (asked or default).items() <= os.environ.items()


@pytest.fixture
def checkout(tmp_path):
    left_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "_skipped.json", "build", "runs")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=left_out)


def python(folder, *arguments, **environment):
    environment = {**os.environ, "CAPSROUTE_SKIP_CUDA": "1", **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def build(folder, kind, **environment):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return python(folder, "-c", script, **environment)


def test_sdist_installs_with_no_compiler_and_says_so(checkout, tmp_path):
    sources = {str(path.relative_to(checkout)) for path in checkout.glob("csrc/**/*.*")}
    assert build(checkout, "sdist").returncode == 0
    (sdist,) = checkout.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert sources | {"LICENSE"} <= {name.partition("/")[2] for name in archive.getnames()}
        archive.extractall(tmp_path, filter="data")

    unpacked, site = tmp_path / sdist.name.removesuffix(".tar.gz"), tmp_path / "site"
    assert build(unpacked, "wheel", CXX="no-such-compiler").returncode == 0
    with zipfile.ZipFile(*unpacked.glob("dist/*.whl")) as wheel:
        wheel.extractall(site)
    assert (site / "capsroute/py.typed").exists()
    assert len(list(site.glob("capsroute/data/sample/*.gz"))) == 4

    script = (
        "import torch, capsroute.cli; capsroute.cli.main(['info', '--json']);"
        "[capsroute.dynamic_routing(torch.ones(1, 2, 3, 4), r) for r in (1, 2)]"
    )
    # Without site's hooks, an editable install cannot lend this package its compiled modules.
    used = python(site, "-S", "-c", script, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))
    reason = json.loads(used.stdout)["cpu"]["missing"]
    assert "no C++ compiler (no-such-compiler); install g++" in reason
    assert used.stderr.count(reason) == 1


def test_a_compile_error_fails_the_build(checkout):
    for source in checkout.glob("csrc/cpu/*.cpp"):
        source.write_text("#error planted\n")
    failed = build(checkout, "wheel")
    assert failed.returncode != 0
    assert "planted" in failed.stdout + failed.stderr
    assert not list(checkout.glob("dist/*.whl"))
