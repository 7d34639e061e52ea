"""`traindbg.watch`: `run` for a block of code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from traindbg.conditions.watches import validate_options
from traindbg.errors import TraindbgError
from traindbg.launch.job import Job
from traindbg.records import OnFault, Options
from traindbg.report.terminal import print_notice


@dataclass(frozen=True)
class WatchedRun:
    """The run that a `watch` block is recorded in."""

    path: Path


def watch(
    out: str | os.PathLike[str] | None = None,
    *,
    on_fault: OnFault = "halt",
    pdb: bool = False,
    watches: Iterable[str] = (),
    ignore: Iterable[str] = (),
    record_every: int = 1,
) -> AbstractContextManager[WatchedRun]:
    """Records the training in a `with` block as `traindbg run` would, and prints the report when the block ends.

    `out` is the run folder, new or empty; by default, a new one in `traindbg-runs/`. At a fault, `on_fault="halt"`
    raises a `SystemExit` with status 3, and `pdb=True` opens the debugger at the guilty op. `watches` and `ignore`
    take what `--watch` and `--ignore` do, such as `["tensor_too_large max_gt=100 on encoder.* then halt"]`.
    `record_every=N` keeps the statistics of every Nth step only, and still checks each for non-finite values.

    Inside `traindbg run` or another `watch`, the block joins that run, and these arguments have no effect.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise TraindbgError(f"out must be a folder's path, not a {type(out).__name__}. watch() finds models by itself.")
    if on_fault not in get_args(OnFault):
        raise TraindbgError(f"on_fault must be {' or '.join(map(repr, get_args(OnFault)))}, not {on_fault!r}.")
    if not isinstance(pdb, bool):
        raise TraindbgError(f"pdb must be True or False, not {pdb!r}.")
    if type(record_every) is not int or record_every < 1:
        raise TraindbgError(f"record_every must be a whole number from 1 up, not {record_every!r}.")
    options = Options(on_fault, pdb, record_every, _texts("watches", watches), _texts("ignore", ignore))
    validate_options(options, may_import=True)
    return _watching(None if out is None else Path(out), options)


def _texts(argument: str, given: object) -> tuple[str, ...]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise TraindbgError(f"{argument} must be a list of strings, not {given!r}.")
    return tuple(map(str, texts))


@contextmanager
def _watching(out: Path | None, options: Options) -> Iterator[WatchedRun]:
    if Job.current is not None:
        if options.watches or options.ignore:
            print_notice("This block joins a run that has begun, so its own watches and ignore have no effect.")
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
