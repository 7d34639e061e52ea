"""Lets a job take a few steps, makes every experiment on the last of them, and ends the job."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from traindbg.adapters.torch.audit import experiments
from traindbg.adapters.torch.audit.checkpoints import before_checkpoints
from traindbg.adapters.torch.audit.experiment import Experiment, NotApplicable
from traindbg.adapters.torch.audit.subject import Subject
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.replay.reruns import Reruns
from traindbg.adapters.torch.taping.calls import BackwardPass, calls_of
from traindbg.conditions.audit_kinds import AUDIT_KINDS, NO_TRAINING
from traindbg.core.package import subclasses_in
from traindbg.core.records import Check, Gap, Outcome
from traindbg.core.words import counted, short_path
from traindbg.report.terminal import print_notice
from traindbg.runtime.features import DIAGNOSES
from traindbg.runtime.forking import CannotReplay
from traindbg.runtime.models import weights_of

AUDIT = "the audit"
EXPERIMENTS = sorted(subclasses_in(experiments, Experiment), key=lambda each: each.order)
SECONDS_FOR_STEPS = 60.0  # A slower job is audited once this time has passed since its first step.
SECONDS_FOR_EXPERIMENT, STEPS_FOR_EXPERIMENT = 60.0, 20  # It may take the longer of the two.
FEWEST_STEPS = 2
MOST_PASSES_OF_A_STEP = 2048  # A job whose optimizer never steps is audited after so many.
MOST_PASSES = 4  # Of different kinds, such as a generator's and a critic's.
_WORST_FIRST: tuple[Outcome, ...] = ("found", "not_run", "passed", "not_applicable")


class _Kept:
    """The latest two backward passes of one kind, with the models that they call."""

    def __init__(self) -> None:
        self.models: list[object] = []
        self.latest: BackwardPass | None = None
        self.earlier: BackwardPass | None = None  # Of an earlier step.
        self.step = -1


class Auditor:
    """Keeps the job's backward passes until it is time to experiment."""

    def __init__(self, job: TorchJob, end: Callable[[BaseException | None], NoReturn]) -> None:
        """`end` is given what stopped the job, if the audit did not."""
        self._job, self._end = job, end
        self._kept: dict[object, _Kept] = {}
        self._first_step_ended: float | None = None
        self._passes_of_step = 0
        self._is_busy = self._is_over = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        job.torch_events.optimizer_made.subscribe(AUDIT, self._optimizers.add)
        job.torch_events.backward_begins.subscribe(AUDIT, self._keep)
        job.torch_events.backward_ended.subscribe(AUDIT, self._backward_ended, order=9)
        job.events.step_ended.subscribe(AUDIT, self._step_ended, order=9)
        job.events.step_began.subscribe(AUDIT, self._step_began, order=9)
        job.events.fault_reported.subscribe(AUDIT, self._fault_reported, order=9)
        job.events.job_ended.subscribe(AUDIT, self._job_ended, order=-1)
        before_checkpoints(job.cleanup, self._before_checkpoint)
        job.cleanup.callback(self._kept.clear)

    def _keep(self, backward: BackwardPass, roots: Sequence[Tensor]) -> None:
        calls = [
            call for call in calls_of(backward) if call.kind != "op" and (call.requires_grad or backward.enclosing)
        ]
        key = backward.place.site, frozenset(call.name for call in calls)
        if key not in self._kept and len(self._kept) < MOST_PASSES:
            self._kept[key] = _Kept()
        if (kept := self._kept.get(key)) is not None:
            # The audit may come after the job has let go of its models.
            kept.models = [call.function() for call in calls_of(backward) if isinstance(call.function, weakref.ref)]
            kept.earlier = kept.latest if kept.step != self._job.clock.step else kept.earlier
            kept.latest, kept.step = backward, self._job.clock.step

    def _backward_ended(self, *_: object) -> None:
        self._passes_of_step += 1
        if self._passes_of_step >= MOST_PASSES_OF_A_STEP:
            self._conclude(None)

    def _step_ended(self) -> None:
        self._first_step_ended = self._first_step_ended or time.monotonic()
        is_slow = time.monotonic() - self._first_step_ended > SECONDS_FOR_STEPS
        # Ranks must stop at the same step, and their clocks differ.
        if is_slow and self._job.clock.step >= FEWEST_STEPS and self._job.ranks.size == 1 and self._kept:
            self._conclude(None)
        self._step_began(margin=0)

    def _step_began(self, margin: int = 1) -> None:
        """A step that waits in vain for a second optimizer has no end of its own."""
        self._passes_of_step = 0
        if self._kept and self._job.clock.step >= self._job.options.audit_steps + margin:
            self._conclude(None)

    def _fault_reported(self, _: object) -> None:
        if self._job.incidents.halted:
            self._conclude(None)

    def _before_checkpoint(self, path: str) -> None:
        job = self._job
        if self._is_busy or not self._kept or job.is_closed or path.startswith(str(job.recorder.folder)):
            return
        if torch.compiler.is_compiling():  # It keeps a cache of such files.
            return
        if not self._is_over:
            print_notice(f"The job was about to write {short_path(path)}, so it ends here.")
        error = sys.exc_info()[1] or getattr(sys, "last_value", None) if job.ends_with_process else None
        self._conclude(None if isinstance(error, StopIteration | SystemExit) else error, others_are_here=False)

    def _job_ended(self, error: BaseException | None) -> None:
        if not self._kept:
            self._give_up(NO_TRAINING)
        elif not self._is_over:
            self._is_over = True
            self._audit(None if isinstance(error, SystemExit) else error, others_are_here=True)

    def _conclude(self, error: BaseException | None, *, others_are_here: bool = True) -> NoReturn:
        if not self._is_over:
            self._is_over = True
            if self._job.clock.step:  # What a job has never done by its end, this one might yet have done.
                self._job.recorder.cut_short(DIAGNOSES)
            try:
                self._audit(error, others_are_here=others_are_here)
                self._job.ranks.stop_together()
            except BaseException as stop:  # Such as Ctrl-C, at which many jobs save.
                error = stop
        self._end(error)

    def _give_up(self, reason: str) -> None:
        for kind in AUDIT_KINDS if self._job.ranks.rank == 0 else ():
            self._job.incidents.set_check(Check(kind, "not_run", reason))

    def _audit(self, error: BaseException | None, *, others_are_here: bool) -> None:
        job = self._job
        if error is not None or job.incidents.halted:
            self._give_up("The job was halted first." if job.incidents.halted else "The job failed first.")
            return
        self._give_up("The audit was stopped first.")
        self._is_busy = True
        try:
            if job.ends_with_process:  # Their memory is better used for the experiments.
                for model in job.models:
                    for _, parameter in weights_of(model):
                        parameter.grad = None
                for optimizer in self._optimizers:
                    vars(optimizer).get("state", {}).clear()
            passes = [each for kept in self._kept.values() for each in (kept.latest, kept.earlier) if each]
            reruns = Reruns(job, passes, others_are_here=others_are_here, fetches=job.ranks.rank == 0)
            with reruns.in_process() as steps:
                taped = {id(each.backward): each for each in steps}
                subjects = [
                    Subject(taped[id(each.latest)], taped.get(id(each.earlier))) for each in self._kept.values()
                ]
                if reruns.obstacle:
                    self._give_up(_sentence(reruns.obstacle))
                elif job.ranks.rank == 0:  # The others run the same code, and only hand over their shards.
                    self._experiment(subjects)
        finally:
            self._is_busy = False

    def _experiment(self, subjects: list[Subject]) -> None:
        job = self._job
        pace = (time.monotonic() - (self._first_step_ended or time.monotonic())) / max(job.clock.step - 1, 1)
        print_notice(f"Auditing after {counted(job.clock.step, 'step')}.")
        for number, experiment in enumerate(EXPERIMENTS, 1):
            if experiment.kind in job.options.ignore:
                job.incidents.set_check(Check(experiment.kind, "not_run", "It was ignored."))
                continue
            print_notice(f"[{number}/{len(EXPERIMENTS)}] {experiment.kind}")
            deadline = time.monotonic() + max(SECONDS_FOR_EXPERIMENT, STEPS_FOR_EXPERIMENT * pace)
            checks = [self._attempt(experiment, subject, deadline) for subject in subjects]
            check = min(checks, key=lambda each: _WORST_FIRST.index(each.outcome))
            if experiment.kind in AUDIT_KINDS or check.outcome == "passed":  # Else its diagnosis has more to say.
                job.incidents.set_check(check)

    def _attempt(self, experiment: type[Experiment], subject: Subject, deadline: float) -> Check:
        incidents, kind = self._job.incidents, experiment.kind
        subject.step = replace(subject.step, deadline=deadline)
        try:
            verdict = experiment(subject).run()
        except NotApplicable as reason:
            return Check(kind, "not_applicable", str(reason))
        except CannotReplay as obstacle:
            return Check(kind, "not_run", _sentence(str(obstacle)))
        except (MemoryError, torch.OutOfMemoryError):
            return Check(kind, "not_run", "There was not enough memory.")
        except Exception as error:
            incidents.add_gap(Gap.turned_off(f"the experiment {kind}", self._job.clock.step, error), error)
            return Check(kind, "not_run", f"traindbg failed with {type(error).__name__}.")
        check = Check(kind, "found") if verdict.findings else Check(kind, "passed", verdict.reason)
        for finding in verdict.findings:
            causes = filter(None, (incidents.get(f"{each}:{finding.model}") for each in experiment.follows_from))
            if cause := next((each for each in causes if each.severity != "info"), None):
                incidents.record(replace(cause, notes=[*cause.notes, f"It may also explain this: {finding.message}"]))
                check = Check(kind, "not_run", f"It can't be told from the {cause.kind} until that is mended.")
            elif (known := incidents.get(finding.key)) is None or known.severity == "info":
                incidents.record(finding)
        return check


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:].rstrip('.')}."
