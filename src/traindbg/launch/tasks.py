"""What a launcher or a scheduler tells a process about its place in a job."""

from __future__ import annotations

import os
import zlib
from typing import NamedTuple

# The variables of a task's rank and of the number of tasks. MPI's come first, since mpirun starts its own daemons as
# SLURM tasks. A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets the step's number of tasks.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Task(NamedTuple):
    """One of the several processes that srun or mpirun started. Its descendants inherit the same variables."""

    rank: int
    size: int
    launch: str  # The same in all its tasks, and fit for a file's name. Empty with MPICH, which names no launch.

    @staticmethod
    def of_this_process() -> Task | None:
        place = next(filter(None, (_rank_and_size(*names) for names in _TASK_VARIABLES)), None)
        if place is None or place[1] < 2:
            return None
        step, namespace = os.environ.get("SLURM_STEP_ID", ""), os.environ.get("PMIX_NAMESPACE")
        if namespace and "OMPI_COMM_WORLD_RANK" in os.environ:  # Under SLURM, only its remote tasks are in a step.
            return Task(*place, f"mpi-{digest(namespace)}")
        return Task(*place, f"slurm-{slurm_job()}.{step}" if slurm_job() and step.isdecimal() else "")


def rank_and_size_from_environment() -> tuple[int, int] | None:
    """As torchrun and its like give them."""
    is_msruns = os.environ.get("MS_ROLE") == "MS_WORKER"
    return _rank_and_size("RANK_ID", "RANK_SIZE") if is_msruns else _rank_and_size("RANK", "WORLD_SIZE")


def is_msruns_scheduler() -> bool:
    """It is given the workers' command, and only serves their rendezvous."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def rank_from_environment() -> int | None:
    place = rank_and_size_from_environment()
    return None if place is None else place[0]


def slurm_job() -> str:
    """Its number, which a requeue keeps. Empty outside SLURM."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isdecimal() else ""


def requeues() -> str:
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _rank_and_size(rank_variable: str, size_variable: str) -> tuple[int, int] | None:
    rank, size = os.environ.get(rank_variable, ""), os.environ.get(size_variable, "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None
