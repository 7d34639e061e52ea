"""Runs a target in this process as a watched job."""

from collections.abc import Callable
from typing import NoReturn

from traindbg.core.errors import HALTED_STATUS, Halt
from traindbg.launch.children import follow_children, is_launcher, leave_inherited_run
from traindbg.launch.configuring import announce_settings
from traindbg.launch.exiting import report_ending, wait_for_threads_and_atexit
from traindbg.launch.job import Job
from traindbg.launch.shadowing import Shadowing
from traindbg.launch.target import Target
from traindbg.launch.tasks import is_msruns_scheduler
from traindbg.runtime.health.stacks import keep_traceback
from traindbg.settings.resolved import Settings

# What torchrun, `mp.spawn` and `subprocess` raise when a child exits with an error.
_CHILD_FAILED = ("ChildFailedError", "ProcessExitedException", "CalledProcessError")


def start_job(
    target: Target, settings: Settings, after_audit: Callable[[BaseException | None], NoReturn] | None = None
) -> Job:
    leave_inherited_run()
    target.become_main()
    if not target.exists() or is_msruns_scheduler():
        raise report_ending(_execute(target))  # As under Python, with no run folder.

    shadowing = Shadowing(target.import_folder)
    shadowing.step_aside()
    with shadowing.libraries_first():
        job = Job(settings.out, target.command, settings.options, shadowing.libraries_first)
        announce_settings(job.folder, settings)
        follow_children(job.folder, settings.options, job.family)
    job.on_stuck, job.after_audit = job.end_at_once, after_audit
    job.start(with_hooks=not is_launcher(target.command))
    return job


def run_to_its_end(target: Target, job: Job) -> tuple[BaseException | None, BaseException]:
    """Returns what the target raised, and what to raise for Python's exit status."""
    error = _execute(target)
    if type(error).__name__ in _CHILD_FAILED and job.any_rank_halted:
        error = Halt()  # The launcher's traceback would only bury the report.
    if error is not None:
        keep_traceback(error)
    job.error, ending = error, report_ending(error)
    wait_for_threads_and_atexit()
    return error, ending


def run_and_exit(target: Target, settings: Settings) -> NoReturn:
    job = start_job(target, settings)
    error, ending = run_to_its_end(target, job)
    job.close(error)
    raise SystemExit(HALTED_STATUS) if job.any_rank_halted else ending


def _execute(target: Target) -> BaseException | None:
    try:
        target.execute()
    except BaseException as error:
        return error
    return None
