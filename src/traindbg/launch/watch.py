"""`traindbg.watch`: `run` for a block of code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from traindbg.errors import TraindbgError
from traindbg.launch.job import Job
from traindbg.records import OnFault, Options


@dataclass(frozen=True)
class WatchedRun:
    """The run that a `watch` block is recorded in."""

    path: Path


def watch(
    out: str | os.PathLike[str] | None = None, *, on_fault: OnFault = "halt", pdb: bool = False
) -> AbstractContextManager[WatchedRun]:
    """Records the training in a `with` block as `traindbg run` would, and prints the report when the block ends.

    `out` is the run folder, new or empty; by default, a new one in `traindbg-runs/`. At a fault, `on_fault="halt"`
    raises a `SystemExit` with status 3, and `pdb=True` opens the debugger at the guilty op.

    Inside `traindbg run` or another `watch`, the block joins that run, and these arguments have no effect.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise TraindbgError(f"out must be a folder's path, not a {type(out).__name__}. watch() finds models by itself.")
    if on_fault not in get_args(OnFault):
        raise TraindbgError(f"on_fault must be {' or '.join(map(repr, get_args(OnFault)))}, not {on_fault!r}.")
    if not isinstance(pdb, bool):
        raise TraindbgError(f"pdb must be True or False, not {pdb!r}.")
    return _watching(None if out is None else Path(out), Options(on_fault=on_fault, pdb=pdb))


@contextmanager
def _watching(out: Path | None, options: Options) -> Iterator[WatchedRun]:
    if Job.current is not None:
        yield WatchedRun(Job.current.folder)
        return

    job = Job(out, list(sys.argv), options)
    try:
        job.start()
        yield WatchedRun(job.folder)
    except BaseException as error:
        job.close(error)
        raise
    job.close(None)
