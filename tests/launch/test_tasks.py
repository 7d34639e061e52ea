"""Tasks of SLURM and MPI are ranks of one run. Their variables stand in for the schedulers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from traindbg.core.errors import TraindbgError
from traindbg.core.records import Options
from traindbg.findings.run import Run
from traindbg.launch.job import Job

BATCH = {"SLURM_JOB_ID": "42", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
REQUEUED = {"SLURM_RESTART_COUNT": "1"}


def srun(rank, step=0):
    return BATCH | {"SLURM_PROCID": str(rank), "SLURM_STEP_ID": str(step), "SLURM_STEP_NUM_TASKS": "2"}


def open_mpi(rank):
    """In an allocation, mpirun's daemon on another machine is a step of its own."""
    own = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-host-7@1"}
    return (srun(0) if rank else BATCH) | own


def mpich(rank):
    return {"PMI_RANK": str(rank), "PMI_SIZE": "2"}


def msrun(rank):
    return {"MS_ROLE": "MS_WORKER", "RANK_ID": str(rank), "RANK_SIZE": "2"}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(variables, out=None, parent=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | variables)
            job = Job(parent.folder, None, Options(), family=parent.family) if parent else Job(out, [], Options())
        job.variables = variables
        return job

    return start


def end(job, *, trains=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ | job.variables)
        job._recorder.ensure_part(trains=True) if trains else None
        job.close(None)
    return job.folder


def parts(folder):
    return [(part.status.rank, part.status.attempt) for part in Run(folder).parts]


@pytest.mark.parametrize("out", [None, Path("run")])
@pytest.mark.parametrize("task", [srun, open_mpi, mpich])
def test_tasks_share_a_run_and_one_report(start, task, out, capfd):
    (folder,) = {end(job) for job in [start(task(1), out), start(task(0), out)]}
    assert parts(folder) == [(0, 0), (1, 0)]
    assert capfd.readouterr().err.count("next: ") == 1


def test_workers_of_msrun_share_the_folder_that_they_are_given(start):
    (folder,) = {end(job) for job in [start(msrun(rank), Path("run")) for rank in (1, 0)]}
    assert parts(folder) == [(0, 0), (1, 0)]


def test_the_scheduler_of_msrun_runs_the_script_though_the_workers_have_the_folder(start):
    end(start(msrun(0), Path("run")))
    Path("train.py").write_text("print('serving')")
    command = [sys.executable, "-m", "traindbg", "run", "--out", "run", "train.py"]
    ended = subprocess.run(command, env=os.environ | {"MS_ROLE": "MS_SCHED"}, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "serving\n", "")


@pytest.mark.parametrize("out", [None, Path("run")])
def test_a_requeue_is_a_new_attempt(start, out):
    (folder,) = {end(start(srun(rank) | turn, out)) for turn in ({}, REQUEUED) for rank in (1, 0)}
    assert parts(folder) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("later", [srun(0), srun(0, step=1), srun(0) | REQUEUED | {"SLURM_JOB_ID": "43"}, BATCH])
def test_a_later_launch_gets_no_share(start, later):
    assert end(start(srun(0))) != end(start(later))
    end(start(srun(0), Path("run")))
    with pytest.raises(TraindbgError, match="already in use"):
        start(later, Path("run"))


def test_a_batch_script_without_srun_is_one_process_that_may_be_requeued(start):
    (folder,) = {end(start(BATCH | turn, Path("run"))) for turn in ({}, REQUEUED)}
    assert parts(folder) == [(0, 0), (0, 1)]
    with pytest.raises(TraindbgError, match="already in use"):
        start(BATCH | REQUEUED, Path("run"))


def test_a_halt_before_the_requeue_is_not_this_attempts(start):
    start(BATCH, Path("run"))._recorder.close("halted")
    job = start(BATCH | REQUEUED, Path("run"))
    end(job)
    assert not job.any_rank_halted


@pytest.mark.parametrize("by_torchrun", [True, False])
def test_a_task_that_launches_ranks_is_none_itself(start, by_torchrun):
    tasks = [start(srun(number)) for number in range(2)]
    for rank in range(4):
        own = {"RANK": str(rank), "WORLD_SIZE": "4"} if by_torchrun else {}
        child = start(srun(rank // 2) | own, parent=tasks[rank // 2])
        child.suggest_rank(rank % 2)  # As `mp.spawn` does, from 0 in each task.
        end(child)
    (folder,) = {end(task, trains=False) for task in tasks}
    assert parts(folder) == [(0, 0), (1, 0), (2, 0), (3, 0)]


def test_a_task_that_never_trains_still_has_its_part(start):
    end(start(srun(0)))
    assert parts(end(start(srun(1)), trains=False)) == [(0, 0), (1, 0)]
