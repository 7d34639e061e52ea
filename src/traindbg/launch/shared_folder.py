"""One run folder for the several `traindbg run` of one launch: ranks, tasks, machines with one disk, and requeues.

Each leaves an empty file there, whose name tells its own ranks and restarts from a later launch.
"""

from __future__ import annotations

import fcntl
import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from traindbg.launch.tasks import Task, digest, rank_and_size_from_environment, requeues, slurm_job
from traindbg.store.files import locked_folder
from traindbg.store.folder import DEFAULT_ROOT, already_in_use, cannot_create, create_run

_MARK = ".launch"
_ALONE = "alone"  # The place of a SLURM job's only `traindbg run`, which shares its folder with its requeues.
_MANY_MACHINES = re.compile(r" --(?:nnodes|num[-_]machines)[ =](?!1 |1:1 )")
_MACHINE_NUMBER = re.compile(r" --(?:node|machine)[-_]rank[ =](\d+) ")


class Seat(NamedTuple):
    """A launcher's place in a launch. All are single words."""

    place: str
    launcher: str
    attempt: str  # Differs after a requeue, and on the machine that replaces another in an elastic job.
    job: str  # The names that it has, with dots between them.

    @staticmethod
    def of_this_process(command: list[str]) -> Seat | None:
        """None unless other processes may have been given the same folder."""
        rank, size = rank_and_size_from_environment() or (None, 1)
        host, line = digest(os.uname().nodename), f" {' '.join(command)} "
        attempt, job = digest(requeues()), slurm_job()
        if rank is not None and (name := os.environ.get("TORCHELASTIC_RUN_ID")) is not None:
            # torchrun keeps its workers' files in a new temporary folder, as `FOLDER/attempt_0/3/error.json`.
            logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
            launcher = digest(f"{host} {name} {logs or os.getppid()}")
            names = ".".join(filter(None, [digest(name) * (name != "none"), job]))
            return Seat(f"node{os.environ.get('GROUP_RANK', 0)}", launcher, host + attempt, names)
        if (task := Task.of_this_process()) is not None and rank in (None, task.rank):
            return Seat(f"task{task.rank}", digest(task.launch or f"{host} {os.getppid()}"), attempt, job)
        if size > 1:
            place = f"rank{rank}"
        elif _MANY_MACHINES.search(line):
            place = f"node{number[1] if (number := _MACHINE_NUMBER.search(line)) else host}"
        elif job:
            place = _ALONE
        else:
            return None
        return Seat(place, os.urandom(4).hex(), attempt, job)

    @property
    def file(self) -> str:
        return "-".join([_MARK, *self])

    @property
    def is_alone(self) -> bool:
        return self.place == _ALONE

    @property
    def is_task(self) -> bool:
        return self.place.startswith("task")

    def may_join(self, folder: Path) -> bool:
        names = os.listdir(folder) if folder.exists() else []
        others = [Seat(*words[1:]) for name in names if (words := name.split("-"))[0] == _MARK and len(words) == 5]
        if self in others and not self.is_task:  # One of torchrun's workers, or their restart.
            return True
        rivals = [other for other in others if other.place == self.place or other.is_alone or self.is_alone]
        return not names or (bool(others) and all(map(self._succeeds, rivals)))

    def _succeeds(self, other: Seat) -> bool:
        same_job = self.job and not set(self.job.split(".")).isdisjoint(other.job.split("."))
        return bool(same_job) and self.attempt != other.attempt


class SharedFolder:
    """This process's hold on the folder of its launch."""

    def __init__(self, seat: Seat, out: Path | None, command: list[str]) -> None:
        try:
            self.path = _join_default(seat, command) if out is None else _join(seat, out, command)
            self._lock = os.open(self.path / f".lock-{seat.launcher}", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise cannot_create(out, error) from error
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def leave(self) -> bool:
        """Whether this was the last of its launcher's processes. The last one keeps the lock until it exits."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # A file system without locks.
            return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
        return True


def _join(seat: Seat, out: Path, command: list[str]) -> Path:
    if not seat.may_join(out):
        raise already_in_use(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / seat.file).touch()  # Before any other file, so that a rank which comes now does not take it for used.
    return create_run(out, command, is_shared=True)


def _join_default(seat: Seat, command: list[str]) -> Path:
    if seat.is_task and (task := Task.of_this_process()) is not None:
        # Tasks on several machines agree on a name without a lock, which their file system may not honour.
        name = task.launch or f"mpi-{seat.launcher}"
        folders = (DEFAULT_ROOT / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return _join(seat, next(filter(seat.may_join, folders)), command)
    with locked_folder(DEFAULT_ROOT):
        for mark in DEFAULT_ROOT.glob(f"*/{_MARK}-*-{seat.launcher}-*"):
            return mark.parent.resolve()
        folder = create_run(None, command)
        (folder / seat.file).touch()
        return folder
