"""What setup.py builds, what it leaves out and why, and what the distributions hold."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
import setuptools
import torch
from harness import ROOT
from torch.utils import cpp_extension

NVCC = """#!/bin/sh
case "$*" in
  *--version*) echo 'release {release}, V0' ;;
  *--list-gpu-arch*) printf 'compute_%s\\n' 61 75 80 86 89 90 ;;
  *--dryrun*) echo '#$ TOP=/kit/targets/linux' ;;
  *gcc-99*) echo 'host_config.h:143:2: error: #error -- unsupported GNU version!'; exit 1 ;;
esac
"""


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Run setup.py up to its call of setup(), beside a pretended torch, nvcc and GPUs."""

    def run(torch_cuda="13.0", nvcc="13.0", gpus=(), home=tmp_path, **environment):
        if nvcc:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/nvcc").write_text(NVCC.format(release=nvcc))
            (tmp_path / "bin/nvcc").chmod(0o755)
        made = {}
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], **environment})
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: gpus[index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_120"])
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(home))
        monkeypatch.setattr(setuptools, "setup", made.update)
        skipped = runpy.run_path("setup.py")["skipped"]
        return {extension.name: extension for extension in made["ext_modules"]}, skipped

    return run


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (dict(torch_cuda=None), "has no CUDA"),
        (dict(nvcc=None), "no nvcc"),
        (dict(nvcc="12.4"), "nvcc 12.4 does not match torch's CUDA 13.0"),
        (dict(CAPSROUTE_SKIP_CUDA="1"), "CAPSROUTE_SKIP_CUDA"),
        (dict(gpus=[(6, 1)]), "capability 7.5 or later, not 6.1"),
        (dict(TORCH_CUDA_ARCH_LIST="Volta"), "capability 7.5 or later, not 7.0"),
        (dict(CC="gcc-99"), "(unsupported GNU version!); set CC"),
    ],
    ids=str,
)
def test_cuda_is_left_out_with_its_cause(configure, machine, cause):
    extensions, skipped = configure(**machine)
    assert (list(extensions), list(skipped)) == (["capsroute._cpu"], ["cuda"])
    assert cause in skipped["cuda"]
    assert "reinstall" in skipped["cuda"]


@pytest.mark.toolchain
def test_a_real_nvcc_that_refuses_its_gcc_leaves_cuda_out(configure, tmp_path):
    compiler = tmp_path / "gcc"
    compiler.write_text('#!/bin/sh\nexec gcc -U__GNUC__ -D__GNUC__=99 "$@"\n')
    compiler.chmod(0o755)
    home = Path(shutil.which("nvcc")).parents[1]
    _, skipped = configure(nvcc=None, home=home, CC=str(compiler))
    assert "(unsupported GNU version!" in skipped["cuda"]


def test_without_pythons_headers_nothing_is_compiled(configure, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_, **__: str(tmp_path))
    extensions, skipped = configure()
    assert not any(extension.sources for extension in extensions.values())
    assert all("python3-dev" in skipped[device] for device in ("cpu", "cuda"))


@pytest.mark.parametrize(
    ("machine", "codes", "note"),
    [
        (dict(), "sm_75 sm_80 compute_90 sm_90", ""),
        (dict(TORCH_CUDA_ARCH_LIST="8.6"), "sm_86", ""),
        (dict(gpus=[(8, 9)], CAPSROUTE_SKIP_CUDA="auto"), "compute_89 sm_89", ""),
        (dict(gpus=[(6, 1), (8, 6)]), "compute_86 sm_86", "not 6.1, where routing will run in"),
        (dict(gpus=[(12, 0)]), "compute_90", "too old for capability 12.0"),
    ],
    ids=str,
)
def test_cuda_is_built_for_the_gpus_that_it_can_serve(configure, capsys, machine, codes, note):
    extensions, skipped = configure(nvcc="13.2", **machine)
    assert not skipped
    flags = extensions["capsroute._cuda"].extra_compile_args["nvcc"]
    assert [flag.partition(",code=")[2] for flag in flags if "gencode" in flag] == codes.split()
    assert note in capsys.readouterr().err


def test_the_nvcc_that_was_found_compiles_with_the_headers_that_it_names(configure, tmp_path):
    extension = configure()[0]["capsroute._cuda"]
    assert Path(cpp_extension.CUDA_HOME) == tmp_path
    assert "/kit/targets/linux/include" in extension.include_dirs
    assert "/kit/targets/linux/lib" in extension.library_dirs


def test_a_build_by_make_with_no_gpu_blames_no_variable(configure):
    _, skipped = configure(CAPSROUTE_SKIP_CUDA="auto")
    assert "no GPU was visible" in skipped["cuda"]
    assert "CAPSROUTE" not in skipped["cuda"]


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


def replace_the_kernels(checkout, text):
    for source in checkout.glob("csrc/**/*.cpp"):
        source.write_text(text)


@pytest.mark.parametrize("text", ["", "#error planted\n"], ids=["sound", "broken"])
def test_make_shows_the_compiler_only_when_it_fails(checkout, text):
    replace_the_kernels(checkout, text)
    (checkout / ".venv").mkdir()
    command = ["make", "build", "--assume-old=.venv/.demo", f"PY={sys.executable}"]
    bare = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    made = subprocess.run(command, cwd=checkout, env=bare, capture_output=True, text=True)
    assert (made.returncode != 0) == ("-O3" in made.stdout + made.stderr) == bool(text)
    assert "CAPSROUTE_SKIP_CUDA" not in made.stdout + made.stderr


def test_a_compile_error_fails_the_build(checkout):
    replace_the_kernels(checkout, "#error planted\n")
    failed = build(checkout, "wheel")
    assert failed.returncode != 0
    assert "planted" in failed.stdout + failed.stderr
    assert not list(checkout.glob("dist/*.whl"))
