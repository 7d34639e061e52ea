"""Runs a target in this process as a watched job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NoReturn

from traindbg.errors import HALTED_STATUS
from traindbg.launch.exiting import flush_streams, report_ending, wait_for_threads_and_atexit
from traindbg.launch.job import Job
from traindbg.launch.shadowing import Shadowing
from traindbg.launch.target import Target
from traindbg.records import Options


def run_and_exit(target: Target, out: Path | None, options: Options) -> NoReturn:
    target.become_main()
    if not target.exists():
        raise report_ending(_execute(target))  # Python's own message, and no run folder.

    shadowing = Shadowing(target.import_folder)
    shadowing.step_aside()
    with shadowing.libraries_first():
        job = Job(out, target.command, options, shadowing.libraries_first)
    job.on_stuck = lambda: _end_stuck_job(job)
    job.start()

    error = _execute(target)
    ending = report_ending(error)
    wait_for_threads_and_atexit()
    job.close(error)
    raise SystemExit(HALTED_STATUS) if job.halted else ending


def _execute(target: Target) -> BaseException | None:
    try:
        target.execute()
    except BaseException as error:
        return error
    return None


def _end_stuck_job(job: Job) -> NoReturn:
    """Ends a script that swallows every halt."""
    try:
        flush_streams()
        job.close(None)
        flush_streams()
    finally:
        os._exit(HALTED_STATUS)
