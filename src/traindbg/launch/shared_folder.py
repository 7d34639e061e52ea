"""One run folder for the several `traindbg run` of one launch: ranks under torchrun, or machines with one disk.

Each launcher leaves an empty file there, whose name tells its own ranks and restarts from a later launch.
"""

from __future__ import annotations

import fcntl
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from traindbg.launch.rank_writer import rank_from_environment
from traindbg.store.files import locked_folder
from traindbg.store.folder import DEFAULT_ROOT, already_in_use, cannot_create, create_run

_MARK = ".launch"
_MANY_MACHINES = re.compile(r" --(?:nnodes|num[-_]machines)[ =](?!1 |1:1 )")
_MACHINE_NUMBER = re.compile(r" --(?:node|machine)[-_]rank[ =](\d+) ")


class Seat(NamedTuple):
    """A launcher's place in a launch. All are single words."""

    place: str
    launcher: str
    host: str
    job: str  # Empty when the launch has no name.

    @staticmethod
    def of_this_process(command: list[str]) -> Seat | None:
        """None unless other processes may have been given the same folder."""
        host, rank, line = _digest(os.uname().nodename), rank_from_environment(), f" {' '.join(command)} "
        if rank is not None and (name := os.environ.get("TORCHELASTIC_RUN_ID")) is not None:
            # torchrun keeps its workers' files in a new temporary folder, as `FOLDER/attempt_0/3/error.json`.
            logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
            launcher = _digest(f"{host} {name} {logs or os.getppid()}")
            return Seat(f"node{os.environ.get('GROUP_RANK', 0)}", launcher, host, _digest(name) * (name != "none"))
        launcher = os.urandom(4).hex()
        if rank is not None and int(os.environ["WORLD_SIZE"]) > 1:
            return Seat(f"rank{rank}", launcher, host, "")
        if _MANY_MACHINES.search(line):
            number = _MACHINE_NUMBER.search(line)
            return Seat(f"node{number[1] if number else host}", launcher, host, "")
        return None

    @property
    def file(self) -> str:
        return "-".join([_MARK, *self])

    def may_join(self, others: list[Seat]) -> bool:
        if any(other.launcher == self.launcher for other in others):
            return True
        rivals = [other for other in others if other.place == self.place]
        # An elastic job may replace a machine.
        return all(self.job and other.job == self.job and other.host != self.host for other in rivals)


class SharedFolder:
    def __init__(self, seat: Seat, out: Path | None, command: list[str]) -> None:
        try:
            self.path = _join_default(seat, command) if out is None else _join(seat, out, command)
            self._mark = os.open(self.path / seat.file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise cannot_create(out, error) from error
        with suppress(OSError):
            fcntl.flock(self._mark, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def leave(self) -> bool:
        """Whether this was the last of its launcher's processes. The last one keeps the lock until it exits."""
        try:
            fcntl.flock(self._mark, fcntl.LOCK_UN)
            fcntl.flock(self._mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # A file system without locks.
            return os.environ.get("LOCAL_RANK", "0") == "0"
        return True


def _join(seat: Seat, out: Path, command: list[str]) -> Path:
    names = os.listdir(out) if out.exists() else []
    others = [Seat(*words[1:]) for name in names if (words := name.split("-"))[0] == _MARK and len(words) == 5]
    if names and not (others and seat.may_join(others)):
        raise already_in_use(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / seat.file).touch()  # Before any other file, so that a rank which comes now does not take it for used.
    return create_run(out, command, is_shared=True)


def _join_default(seat: Seat, command: list[str]) -> Path:
    with locked_folder(DEFAULT_ROOT):
        for mark in DEFAULT_ROOT.glob(f"*/{_MARK}-*-{seat.launcher}-*"):
            return mark.parent.resolve()
        folder = create_run(None, command)
        (folder / seat.file).touch()
        return folder


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
