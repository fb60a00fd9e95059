"""Building, installing and `make qualify`, each in a copy of the checkout."""

import json
import os
import shutil
import site
import venv

import pytest
import torch

from fastnorm import _native
from tests.commands import ROOT, run
from tests.simt.build import build
from tools import qualify
from tools.packaging import cuda_toolkit

pytestmark = pytest.mark.tooling

QUICK_BUILD = {
    "FASTNORM_BUILD_CUDA": 0,
    "FASTNORM_BUILD_CPU_ISA": _native.cpu_library(_native.cpu_level),
}


@pytest.fixture
def checkout(tmp_path):
    generated = (".*", "build", "_lib", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(*generated))


def test_pip_installs_a_package_and_a_rehearsal_of_qualify_runs_every_stage(checkout, tmp_path):
    # One test, so that the kernels are compiled once.
    rehearse_qualify(install_and_train_elsewhere(checkout, tmp_path), checkout, tmp_path)


def install_and_train_elsewhere(checkout, tmp_path):
    # A new environment that sees this one's torch, as if it had been installed there.
    environment = tmp_path / "environment"
    venv.create(environment, with_pip=True)
    packages = next(environment.glob("lib/python*/site-packages"))
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    python = environment / "bin" / "python"

    log = run(python, "-m", "pip", "install", "-v", checkout, cwd=tmp_path, **QUICK_BUILD)
    assert "Collecting torch" not in log
    script = shutil.copy(checkout / "tests" / "training.py", tmp_path)
    assert str(packages) in run(python, script, cwd=tmp_path)
    backends = "import torch; print(torch.compiler.list_backends())"
    assert "fastnorm" in run(python, "-c", backends, cwd=tmp_path)
    assert "FASTNORM_BUILD_CUDA=0 was set" in run(python, "-m", "fastnorm", cwd=tmp_path)

    # In the checkout its own sources come first, and find the installed libraries.
    tiny = ["--device", "cpu", "--shape", "2x8x4", "--rounds", "1"]
    assert "speed-up over stock" in run(python, "-m", "bench", *tiny, cwd=checkout)
    return python


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def rehearse_qualify(python, checkout, tmp_path):
    # The emulator is borrowed, since it would take minutes to build again.
    (checkout / "tests" / "simt" / "build.py").write_text(
        f"def build():\n    return {str(build())!r}\n"
    )
    # The real sanitizer needs a GPU. This one runs what follows its own six arguments.
    script(tmp_path / "bin" / "compute-sanitizer", 'shift 6; exec "$@"')
    out = tmp_path / "results"
    make = ["make", "qualify", f"PYTHON={python}", f"OUT={out}"]
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    run(
        *make,
        "ARGS=--rehearse --patience 6",
        cwd=checkout,
        PATH=path,
        MAKEFLAGS="",
        **QUICK_BUILD,
    )
    stages = json.loads((out / "qualify.json").read_text())["stages"]
    assert " ".join(stages) == "build check tests memcheck racecheck bench tune compile"
    assert (out / "qualify.log").read_text().count("cases match float64") == 3
    assert json.loads((out / "bench.json").read_text())["results"]
    assert (
        "compile"
        in json.loads((out / "compile.json").read_text())["results"][0]["seconds"]["forward"]
    )


def test_the_stages_time_limits_add_up_to_under_ten_minutes():
    assert sum(stage.seconds for stage in qualify.stages(ROOT, rehearsal=False).values()) < 590


def test_a_failed_stage_does_not_stop_the_rest_and_each_runs_alone(monkeypatch, tmp_path):
    stages = {
        "fails": qualify.Stage(60, ["false"]),
        "hangs": qualify.Stage(1, ["sh", "-c", "sleep 600 & wait"]),
        "missing": qualify.Stage(60, [str(tmp_path / "nothing")]),
        "works": qualify.Stage(60, ["echo", "it ran"]),
    }
    monkeypatch.setattr(qualify, "stages", lambda out, rehearsal: stages)
    assert qualify.main(["--out", str(tmp_path)]) == 1
    assert qualify.main(["--out", str(tmp_path), "works"]) == 0
    results = json.loads((tmp_path / "qualify.json").read_text())["stages"].values()
    assert [r["outcome"].split()[0] for r in results] == ["failed", "stopped", "could", "passed"]
    assert (tmp_path / "qualify.log").read_text().count("\nit ran\n") == 2


@pytest.fixture
def toolkit(monkeypatch, tmp_path):
    """A CUDA 13.0 toolkit that is on PATH only through a wrapper, and a torch to match."""
    home = tmp_path / "toolkit"
    facts = f"'#$ _HERE_={home}/bin' 'release 13.0, V13' compute_75 compute_90"
    script(home / "bin" / "nvcc", f"printf '%s\\n' {facts}")
    script(tmp_path / "wrappers" / "nvcc", f'exec {home}/bin/nvcc "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "wrappers"))
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "FASTNORM_BUILD_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return home


def test_architectures_come_from_the_variable_or_the_gpus_or_the_default(toolkit, monkeypatch):
    assert cuda_toolkit.find_toolkit() == cuda_toolkit.Toolkit(toolkit, "13.0", "8.0;9.0+PTX")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(12, 0), (8, 6)].__getitem__)
    assert cuda_toolkit.find_toolkit().architectures == "8.6;9.0+PTX"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert cuda_toolkit.find_toolkit().architectures == "7.5"


@pytest.mark.parametrize(
    ("cuda", "home", "reason"),
    [
        (None, "", "has no CUDA support"),
        ("12.8", "", "is for CUDA 13.0 and torch needs CUDA 12"),
        ("13.0", "elsewhere", "no nvcc was found"),
    ],
)
def test_cuda_is_left_out_with_the_reason(toolkit, monkeypatch, cuda, home, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_HOME", str(toolkit / home))
    with pytest.raises(cuda_toolkit.UnavailableError, match=reason):
        cuda_toolkit.find_toolkit()
