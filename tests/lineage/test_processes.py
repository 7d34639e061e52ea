"""What needs a real launch: the command, git, the source files, a kill and several ranks."""

import json
import os
import signal
import subprocess
import sys

import pytest

from traindbg.findings.run import Run
from traindbg.store.lineage import read_code, read_lineage

SCRIPT = """
import argparse, os, sys, time, pathlib
import traindbg, parts

parser = argparse.ArgumentParser()
parser.add_argument("-t", dest="token")
parser.add_argument("--password")
parser.add_argument("--max-tokens", type=int)
parser.parse_args()
try:
    os.wait()
    sys.exit("The job has a child that it did not start.")
except ChildProcessError:
    pass

import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=parts.RATE)
model(torch.ones(3, 2)).sum().backward()
optimizer.step()
traindbg.log(accuracy=0.75)
for _ in range(1200):
    written = b"".join(path.read_bytes() for path in pathlib.Path("run").glob("*/lineage.json"))
    if b"accuracy" in written and b'"is_dirty": true' in written:
        break
    time.sleep(0.05)
os.kill(os.getpid(), 9)
"""

RANKS = """
import argparse
import torch

def work(rank, args):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), f"shard{rank}.pt")

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.25)
    torch.multiprocessing.start_processes(work, (parser.parse_args(),), 2, start_method="fork")

main()
"""


def launch(folder, *words, **environment):
    command = [sys.executable, "-m", "traindbg", "run", "--out", "run", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | environment)


def test_a_killed_run_has_its_code_and_no_secret(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    files = {"train.py": SCRIPT, "parts.py": "RATE = 0.1\n", "unused.py": "", ".env": "", "settings.yaml": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    git("init", "-qb", "trial")
    git("add", ".")
    git("commit", "-qm", "First")
    git("remote", "add", "origin", "https://me:s3cr3t-1@example.invalid/repo.git")
    (tmp_path / "parts.py").write_text('RATE = 0.5\nAPI_KEY = "s3cr3t-2"\nOTHER = "s3cr3t-of-the-environment"\n')
    (tmp_path / ".env").write_text("DATABASE=s3cr3t-3\n")
    (tmp_path / "settings.yaml").write_text("password: s3cr3t-4\n")
    os.utime(tmp_path / "unused.py", (1, 1))  # `git diff` would now rewrite the index.
    index = (tmp_path / ".git" / "index").read_bytes()

    words = ["train.py", "-t", "s3cr3t-5", "--password", "s3cr3t-6", "--max-tokens", "9"]
    done = launch(tmp_path, *words, HF_TOKEN="s3cr3t-of-the-environment")
    assert done.returncode == -signal.SIGKILL, done.stderr
    run = Run(tmp_path / "run")
    found, code = read_lineage(run), read_code(run)
    assert run.command == ["train.py", "-t", "***", "--password", "***", "--max-tokens", "9"]
    assert found.arguments == {"token": "***", "password": "***", "max_tokens": 9}
    assert (found.git.commit, found.git.branch, found.git.is_dirty) == (git("rev-parse", "HEAD"), "trial", True)
    assert (found.hyperparameters["learning_rate"], found.metrics["accuracy"], found.seed) == (0.5, 0.75, None)
    assert list(found.sources) == ["parts.py", "train.py"] and code.files["train.py"] == SCRIPT
    assert "-RATE = 0.1\n+RATE = 0.5\n" in code.diff
    assert [path for path in run.path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []
    assert (tmp_path / ".git" / "index").read_bytes() == index


@pytest.mark.slow
def test_one_rank_writes_the_shared_parts(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    done = launch(tmp_path, "train.py")
    assert done.returncode == 0, done.stderr
    run = Run(tmp_path / "run")
    found = read_lineage(run)
    assert (found.arguments, list(found.sources), found.git, run.gaps) == ({"lr": 0.25}, ["train.py"], None, [])
    assert [os.path.basename(each.path) for each in found.checkpoints] == ["shard0.pt", "shard1.pt"]
    second = run.parts[1].path
    assert not (second / "code.json").exists() and not json.loads((second / "lineage.json").read_text())["packages"]


def test_settings_files_that_the_command_names_are_kept(tmp_path):
    files = {"train.py": "import os; os.chdir('/')", "small.py": "width = 8\n", "data.json": "[]"}
    files |= {"a.yaml": "rate: 0.1\npassword: s3cr3t-1\n", "login.yaml": "me: s3cr3t-2\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = launch(tmp_path, "train.py", "small.py", "--with=a.yaml", "data.json", "new.yaml", "--token", "login.yaml")
    assert done.returncode == 0, done.stderr
    assert read_code(Run(tmp_path / "run")).files == {
        "train.py": files["train.py"],
        "small.py": files["small.py"],
        "a.yaml": "rate: 0.1\npassword: ***\n",
    }
