"""Tells from an exception how a process ended. Importing this loads no NumPy."""

import os
import re
import signal
import time
from collections.abc import Collection
from dataclasses import replace
from inspect import CO_VARARGS
from itertools import pairwise
from pathlib import Path

from traindbg.core.records import Finding, Stack
from traindbg.findings.endings import CRASH, OUT_OF_MEMORY, finding_at
from traindbg.runtime.frames import variables_of
from traindbg.runtime.health.stacks import (
    Visit,
    chain_of,
    library_source,
    message_of,
    stack_of,
    traceback_of,
    visits_in,
)
from traindbg.runtime.recorder import Recorder
from traindbg.store.documents import to_document
from traindbg.store.files import write_json
from traindbg.store.vitals import VITALS_FILE, Ending, How, Vitals, process_file

_CHILD_FAILED = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException")
_LOST_A_RANK = re.compile(
    r"^Dist(Backend|Network|Store)Error|gloo/transport|Connection (closed|reset) by (remote )?peer.*gloo"
    r"|NCCL (communicator was aborted|error)|HCCL.*(error|timeout)|failed to pass monitoredBarrier"
)
_TIMED_OUT = re.compile(r"^(Empty|Full|BrokenBarrierError):|timed? ?out(?![=_])|monitoredBarrier", re.IGNORECASE)
_NO_MEMORY = re.compile(
    r"^\w*MemoryError|out of (\w+ )?memory|(can't|cannot|failed to|unable to) allocate|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED",
    re.IGNORECASE,
)
_ASKS_TO_STOP = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _text(error: BaseException) -> str:
    """Without the lines of code that a worker's traceback quotes."""
    lines = [line for line in message_of(error).splitlines() if not line.startswith(" ")]
    return f"{type(error).__name__}: {' '.join(lines)}"


def is_timeout(error: BaseException) -> bool:
    """A bad argument may be called `timeout` too."""
    waits = (
        each for each in chain_of(error) if not isinstance(each, TypeError | ValueError | LookupError | AttributeError)
    )
    return any(_TIMED_OUT.search(_text(each)) for each in waits)


def signal_behind(visits: list[Visit]) -> int | None:
    """The signal whose handler raised. A handler gets a number, and the frame that it interrupted."""
    for interrupted, handler in pairwise(visits):
        code = handler.site.code
        names = code.co_varnames[: code.co_argcount + bool(code.co_flags & CO_VARARGS)]
        variables = variables_of(handler.frame) if names else {}
        given = [variables.get(name) for name in names]
        values = [each for value in given for each in (value if type(value) is tuple else [value])]
        if any(each is interrupted.frame for each in values):
            return next((each for each in values if type(each) in (int, signal.Signals)), None)
    return None


def classify(error: BaseException) -> tuple[How, BaseException]:
    """Also the exception that counts: a rank may lose the others only while it cleans up after an error of its own."""
    chain, number = list(chain_of(error)), signal_behind(visits_in(error))
    if number == signal.SIGINT or any(isinstance(each, KeyboardInterrupt) for each in chain):
        return "interrupted", error
    if number in _ASKS_TO_STOP:
        return "terminated", error
    if type(error).__name__ == "BdbQuit":
        return "paused", error
    if type(error).__name__ in _CHILD_FAILED:
        return "followed", error
    if lost := [position for position, each in enumerate(chain) if _LOST_A_RANK.search(_text(each))]:
        if own := [each for each in chain[lost[-1] + 1 :] if isinstance(each, Exception)]:
            return "raised", own[0]
        return "timed_out" if is_timeout(chain[lost[-1]]) else "followed", error
    return "finished" if isinstance(error, SystemExit) else "raised", error


def crash_of(error: BaseException, stack: Stack) -> Finding:
    """What the traceback alone says."""
    traceback = traceback_of(error)
    kind = OUT_OF_MEMORY if _NO_MEMORY.search(_text(error)) else CRASH
    library = library_source(visits_in(error))
    return finding_at(stack, kind, traceback[-1].headline, traceback=traceback, library_source=library)


def exit_codes(error: BaseException) -> dict[str, int]:
    """What torchrun and `mp.spawn` tell of their children."""
    if type(error).__name__ not in _CHILD_FAILED:
        return {}
    told = [
        (getattr(each, "pid", 0), getattr(each, "exitcode", None)) for each in getattr(error, "failures", {}).values()
    ]
    told.append((getattr(error, "error_pid", 0), getattr(error, "exit_code", None)))
    return {str(pid): code for pid, code in told if type(code) is int}


def write_ending(run: Path, ending: Ending, pid: int) -> None:
    write_json(process_file(run, "ended", os.uname().nodename, pid).with_suffix(".json"), to_document(ending))


def record_bare_ending(recorder: Recorder, error: BaseException, ignored: Collection[str]) -> None:
    """For a process that has no watched job, or no part."""
    how, error = classify(error)
    if how == "finished":
        return
    stack = stack_of(visits_in(error), recorder.rank, recorder.steps)
    ending = Ending(how, time.time(), stack, traceback_of(error), exit_codes=exit_codes(error))
    if not recorder.ensure_part(trains=False):
        write_ending(recorder.folder, ending, os.getpid())
    elif how in ("raised", "followed") and (crash := crash_of(error, stack)).kind not in ignored:
        recorder.set_findings([*recorder.findings, crash])
    else:
        vitals = Vitals(ending=replace(ending, traceback=[]))
        recorder.write_later(VITALS_FILE, lambda: to_document(vitals), "how the job ended")
