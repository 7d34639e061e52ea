"""Installed as a user would install it, away from the checkout, traindbg does its main job."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
BLANK_CORNERED_DIGIT = 1589


def call(*command, cwd, status=0):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", CHECKOUT, cwd=folder)
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


def install(requirement, folder):
    """A new environment's `bin`, with traindbg its own and every dependency borrowed from this one."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=folder)
    # A borrowed folder's own `.pth` files are not read, so the editable install stays out of sight.
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert call(python, "-c", "import traindbg; print(traindbg.__file__)", cwd=folder).startswith(str(packages))
    return python.parent


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_installed_package_names_the_demos_fault(source, tmp_path):
    traindbg = install(source(tmp_path), tmp_path) / "traindbg"
    shutil.copy(CHECKOUT / "examples/digits.py", tmp_path)

    call(traindbg, "run", "--out", "run", "digits.py", cwd=tmp_path, status=3)

    finding = json.loads(call(traindbg, "report", "run", "--json", cwd=tmp_path))["findings"][0]
    assert (finding["op"], finding["module"], finding["samples"]) == ("div", "lean", [BLANK_CORNERED_DIGIT])


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_audits(source, tmp_path):
    traindbg = install(source(tmp_path), tmp_path) / "traindbg"
    shutil.copy(CHECKOUT / "examples/next_symbol.py", tmp_path)
    assert "warning[future_leak]" in call(traindbg, "audit", "next_symbol.py", cwd=tmp_path, status=1)
