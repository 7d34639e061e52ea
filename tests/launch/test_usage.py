"""The command line's own answers."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "COMMAND"),
        ("rnu train.py", "rnu"),
        ("run", "script"),
        ("run --", "script"),
        ("run -m", "module"),
        ("run --out", "--out"),
        ("run --on-fault stop train.py", "stop"),
        ("run --fast train.py", "--fast"),
        ("run missing.py", "missing.py"),
        ("run --out train.py train.py", "train.py"),
    ],
)
def test_bad_usage_is_one_line(project, command, cause):
    project.write("train.py", "print('ran')")
    result = project.traindbg(*command.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert os.listdir(project.root) == ["train.py"]


def test_version(project):
    assert project.traindbg("--version").stdout == f"traindbg {version('traindbg')}\n"


def test_help(project):
    assert all(name in project.traindbg("--help").stdout for name in ("run", "report", "sql"))
    assert "--on-fault" in project.traindbg("run", "--help").stdout


@pytest.mark.parametrize("command", ["--version", "report run --json"])
def test_a_closed_pipe_is_silent(project, command):
    project.run(project.write("train.py"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed_pipe:
        result = subprocess.run(
            [sys.executable, "-m", "traindbg", *command.split()],
            cwd=project.root,
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
        )
    assert result.stderr == b""
