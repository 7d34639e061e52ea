"""Each way to start ranks gives one run, with a part for each rank and one report."""

import os
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from traindbg.core.records import Check
from traindbg.findings.query import query
from traindbg.findings.run import Run
from traindbg.report.checks import checks_of_run

JOB = Path(__file__).with_name("ranks_job.py")
BIN = Path(sys.executable).parent


def start(*command, **options):
    words = [str(BIN / command[0]), *map(str, command[1:])]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.terminate()
    return process.returncode, output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_loopback():
    return ["--master-addr", "127.0.0.1", "--master-port", free_port()]


def parts(folder):
    return [(part.status.rank, part.status.state, part.status.steps) for part in Run(folder).parts]


def faults(folder):
    return [(each.rank, each.step, each.op) for each in Run(folder).findings if each.severity != "info"]


def test_forked_ranks_are_numbered_by_their_group_and_their_workers_are_quiet(tmp_path):
    status, output = finish(start("traindbg", "run", "--out", tmp_path, "--record-every", 5, JOB, "fork", "workers"))
    assert status == 0, output
    assert output.startswith("traindbg: 2 ranks finished 20 steps; no warnings from ")
    assert output.count("traindbg:") == 1
    assert Check("replicas_differ", "passed") in checks_of_run(Run(tmp_path))
    assert parts(tmp_path) == [(0, "finished", 20), (1, "finished", 20)]
    recorded = query(Run(tmp_path), "select step, count(*) from stats where name = ':output' group by 1 order by 1")
    assert recorded.rows == [(0, 4), (5, 2), (10, 2), (15, 2)]


def test_a_rank_left_in_a_collective_is_ended(tmp_path):
    """Only the guilty rank knows that no loss scale will do, so the other goes on to the next all-reduce."""
    status, output = finish(start("traindbg", "run", "--out", tmp_path, JOB, "spawn", "collapse"))
    assert status == 3 and "Traceback" not in output, output
    assert [state for _, state, _ in parts(tmp_path)] == ["halted", "halted"]
    assert faults(tmp_path) == [(1, 4, "log")]
    assert output.count("next: traindbg report") == 1


def test_ranks_under_torchrun_share_a_folder_and_a_restart_loses_nothing(tmp_path):
    run = ["-m", "traindbg", "run", "--out", tmp_path, JOB, "launched", "restart"]
    status, output = finish(start("torchrun", "--nproc-per-node", 2, "--max-restarts", 1, *on_loopback(), *run))
    assert status == 0, output
    assert parts(tmp_path) == [(0, "killed", 4), (0, "finished", 20), (1, "failed", 4), (1, "finished", 20)]
    losses = query(Run(tmp_path), "select count(*) from scalars where name = 'loss' group by rank")
    assert losses.rows == [(24,), (24,)]
    assert (Run(tmp_path).state, faults(tmp_path)) == ("finished", [])
    assert output.count("next: traindbg report") == 2  # One for each attempt.

    later_launch = os.environ | {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    status, output = finish(start("traindbg", *run[2:], env=later_launch))
    assert status == 2 and "already in use" in output


@pytest.mark.slow
def test_two_machines_with_their_own_folders_are_merged_by_copying(tmp_path):
    launch = ["torchrun", "--nnodes", 2, *on_loopback()]
    folders = [tmp_path / "node0", tmp_path / "node1"]
    nodes = [
        start("traindbg", "run", "--out", folder, *launch, "--node-rank", number, JOB, "launched", "nan")
        for number, folder in enumerate(folders)
    ]
    endings = [finish(node) for node in nodes]
    assert [status for status, _ in endings] == [3, 3], endings
    assert "other ranks' gradients" in " ".join(endings[0][1].split())
    shutil.copytree(folders[1], folders[0], dirs_exist_ok=True)
    assert parts(folders[0]) == [(0, "halted", 4), (1, "halted", 4)]
    assert faults(folders[0]) == [(1, 4, "log")]


@pytest.mark.skipif(find_spec("accelerate") is None, reason="needs accelerate")
@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    launch += ["--main_process_port", free_port()]
    status, output = finish(start("traindbg", "run", "--out", tmp_path, *launch, JOB, "launched", "nan"))
    assert status == 3 and "Traceback" not in output, output
    assert parts(tmp_path) == [(0, "halted", 4), (1, "halted", 4)]
    assert faults(tmp_path) == [(1, 4, "log")]
