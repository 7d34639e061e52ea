"""Decides whether a non-finite value does harm, and looks for its cause."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from traindbg.adapters.mindspore.blame import data_of, explain
from traindbg.adapters.mindspore.framework import Snapshot, tensors_in
from traindbg.adapters.mindspore.internals import Cell
from traindbg.adapters.mindspore.job import MindSporeJob, Pass
from traindbg.adapters.mindspore.saver import FaultSaver
from traindbg.adapters.mindspore.tracer import Tracer
from traindbg.core.fault_wording import kinds, share
from traindbg.core.records import Gap
from traindbg.runtime.frames import Place
from traindbg.runtime.framework import Cause, Tensor
from traindbg.runtime.job_events import GATE
from traindbg.runtime.models import NonFiniteTensor, weights_of
from traindbg.runtime.statistics_blame import blame_module, non_finite_finding

MAX_COPIED_BYTES = 512 << 20  # Of the weights, as they were before an update that can't be stopped.
MAX_PASSES = 8  # Of one step, that may hold the cause.
MOST_SKIPPED = 32
_MAX_COPIES = 2  # Of the weights, for reruns once the job is over.
_MAX_NAMED_PARAMETERS = 20
_UNHARMED = "No update followed from it with non-finite gradients, so the weights are unharmed."
_NOT_FORKED = "The op is looked for once the job is over, since MindSpore can't run in a forked copy of it."
_STAYED_FINITE = (
    "The step stayed finite when it was run again. A rerun draws other random numbers, as for dropout, and leaves "
    "out what the job does to the gradients afterwards."
)
_INSIDE = "The update was inside the compiled graph, so it could not be stopped."
_PUT_BACK = "The job was halted and the weights were put back as they were. The optimizer's state was not."


class Detector:
    """Keeps the step's passes until their gradients have been applied or dropped, and judges them then."""

    def __init__(self, job: MindSporeJob, saver: FaultSaver) -> None:
        self.passes: list[Pass] = []
        self._job, self._faults, self._saver = job, job.faults, saver
        self._accumulates = False  # Some step has had several passes.
        self._trial: tuple[Cause, int, Snapshot | None] | None = None  # Bad gradients that may yet be left unused.
        self._skipped: list[int] = []  # The steps of those in a row.
        self._copies = 0
        job.cell_events.backward_ended.subscribe(GATE, self._backward_ended)
        job.events.step_ended.subscribe(GATE, self._end_step)
        job.events.job_ended.subscribe(GATE, self._job_ended, order=1)
        job.cleanup.callback(self.passes.clear)

    def snapshot(self, parameters: Iterable[Tensor]) -> Snapshot | None:
        parameters = list(parameters)
        return Snapshot(parameters) if sum(each._nbytes for each in parameters) <= MAX_COPIED_BYTES else None

    def before_update(self, non_finite: Sequence[NonFiniteTensor], place: Place, *, applies_any: bool) -> None:
        """An optimizer that the user wrote may skip or mend such gradients. Only its result will tell."""
        faults, step = self._faults, self._job.clock.step
        self._skipped, self._trial = [], None
        if not non_finite:
            faults.is_non_finite = False
            self._settle()
        elif not faults.is_non_finite:
            stops = faults.halts and applies_any
            cause = self._cause(self.passes, non_finite, place, is_over=stops)
            if applies_any or faults.pauses:
                self.passes.clear()  # If the update is skipped on an order, their losses are no news.
                faults.report(cause, step, at_gate=True)
            else:
                self._trial = cause, step, self._all_weights() if faults.halts else None

    def after_update(
        self, optimizer: Cell | None, worse: Sequence[NonFiniteTensor], place: Place, step: int, *, ended: bool = False
    ) -> None:
        faults, trial, self._trial = self._faults, self._trial, None
        if faults.is_non_finite or not worse:
            return
        if trial is None:
            faults.report(_blame_update(optimizer, worse, place), step, weights_are_clean=False, ended=ended)
            return
        cause, step, weights = trial
        if weights is None or ended:
            faults.report(cause, step, weights_are_clean=False, ended=ended)
        else:
            weights.restore()
            faults.report(cause, step, f"The job applied the non-finite gradients. {_PUT_BACK}")

    def after_compiled_update(
        self, optimizer: Cell, this: Pass, worse: Sequence[NonFiniteTensor], weights: Snapshot | None
    ) -> None:
        faults = self._faults
        if not worse or faults.is_non_finite:
            return
        is_put_back = faults.halts and weights is not None
        if is_put_back and weights is not None:
            weights.restore()
        cause = _blame_update(optimizer, worse, this.call.place, is_compiled=True)
        if this.has_bad_loss:
            cause = Cause(non_finite_finding("The loss is not finite.", "forward", None, this.call.place))
        cause = replace(cause, data=data_of(this.call))
        if weights is None:
            note = "The op is unknown, because no copy of the weights from before the step was kept."
            cause = replace(cause, finding=replace(cause.finding, notes=[note]))
        else:
            cause = self._with_rerun(cause, [this], weights, is_over=faults.halts)
        faults.report(
            cause, this.step, f"{_INSIDE} {_PUT_BACK}" if is_put_back else _INSIDE, weights_are_clean=is_put_back
        )

    def skipped(self, this: Pass, non_finite: Sequence[NonFiniteTensor]) -> None:
        """A loss scaler overflows now and then, but not at any scale."""
        self._skipped.append(this.step)
        if len(self._skipped) == MOST_SKIPPED and not self._faults.is_non_finite:
            self.passes.clear()
            cause = self._cause([this], non_finite, this.call.place, is_over=self._faults.halts)
            consequence = f"The job skipped {MOST_SKIPPED} updates in a row, so it has stopped learning."
            self._faults.report(cause, self._skipped[0], consequence)

    def _backward_ended(self, this: Pass, gradients: Any) -> None:
        self._accumulates |= bool(self.passes)
        if gradients is not None and (self._accumulates or this.is_skippable):
            this.has_bad_gradients = bool(self._job.buffer.check([*tensors_in(gradients)])[1])
        suspects = [each for each in self.passes if each.has_bad_loss or each.has_bad_gradients is not False]
        self.passes[:] = [*sorted(suspects, key=_innocence)[: MAX_PASSES - 1], this]

    def _end_step(self) -> None:
        if self.passes and self._trial is None:
            self._settle()
        self.passes.clear()
        self._job.latest_call = None

    def _job_ended(self, error: BaseException | None) -> None:
        job, bad = self._job, [each for each in self.passes if each.has_bad_loss]
        if job.incidents.halted or self._faults.is_non_finite or not job.can_run_ops:
            return
        if self._trial is not None:
            named = [pair for model in job.models for pair in weights_of(model)]
            self.after_update(None, job.weights.check(named), Place(), job.clock.step, ended=True)
        elif bad and isinstance(error, Exception):
            cause = self._cause(bad, [], bad[0].call.place, is_over=True)
            self._faults.report(cause, bad[0].step, "The job raised before it updated the weights.", ended=True)
        else:
            self._settle()

    def _settle(self) -> None:
        """Tells of a non-finite loss that did no harm."""
        for this in (each for each in self.passes if each.has_bad_loss and not self._faults.is_non_finite):
            self._faults.warn(self._cause([this], [], this.call.place, is_over=False), this.step, _UNHARMED)
        self.passes[:] = [each for each in self.passes if not each.has_bad_loss]

    def _all_weights(self) -> Snapshot | None:
        weights = [each for model in self._job.models for _, each in weights_of(model)]
        return self.snapshot([*weights, *(each for this in self.passes for each in this.weights)])

    def _cause(
        self, passes: list[Pass], non_finite: Sequence[NonFiniteTensor], place: Place, *, is_over: bool
    ) -> Cause:
        passes = sorted(passes, key=_innocence)
        first = passes[0] if passes else None
        has_bad_loss = first is not None and first.has_bad_loss
        place = first.call.place if first else place
        finding = blame_module(self._job.buffer, non_finite, place, has_bad_loss=has_bad_loss, in_a_pass=bool(passes))
        cause, weights = Cause(finding, data_of(first.call) if first else {}), None
        if not is_over and self._copies < _MAX_COPIES and self._job.incidents.get(finding.key) is None:
            self._copies, weights = self._copies + 1, self._all_weights()
        cause = self._with_rerun(cause, passes, weights, is_over=is_over)
        names = [each.weight.name.name for each in non_finite[:_MAX_NAMED_PARAMETERS]]
        is_backward = cause.finding.phase == "backward"
        return replace(cause, finding=replace(cause.finding, parameters=names)) if is_backward else cause

    def _with_rerun(self, cause: Cause, passes: list[Pass], weights: Snapshot | None, *, is_over: bool) -> Cause:
        """`cause` is what the statistics tell. `weights` are the step's, for a rerun after they have moved on."""
        note = "The op is unknown, because no backward pass of this step was seen."
        if passes and is_over:
            self._job.incidents.prepare_to_halt()
            self._saver.restore_statistics()
            found, note = self._rerun(passes)
            if found is not None:
                return found
        elif passes:
            note = _NOT_FORKED
            if weights is not None:
                cause = replace(cause, replay_when_over=partial(self._rerun_later, passes, weights))
        return replace(cause, finding=replace(cause.finding, notes=[note]))

    def _rerun_later(self, passes: list[Pass], weights: Snapshot) -> Cause | None:
        if not self._job.can_run_ops:
            return None
        latest = Snapshot(parameter for parameter, _ in weights.copies.values())
        try:
            weights.restore()
            return self._rerun(passes)[0]
        finally:
            latest.restore()

    def _rerun(self, passes: list[Pass]) -> tuple[Cause | None, str]:
        """Or else a note on why the op is unknown."""
        job, note = self._job, _STAYED_FINITE
        try:
            for this in passes:
                trace = Tracer(job, this.call).run()
                if (cause := explain(job, this.call, trace)) is not None:
                    module = cause.finding.module
                    trend = [] if module is None else [f"{module}:output"]
                    return replace(cause, finding=replace(cause.finding, trend=trend)), ""
                if trace.obstacle or trace.error:
                    why = trace.obstacle or f"the step raised {type(trace.error).__name__} when it was run again"
                    note = f"The op is unknown, because {why}."
                elif this.ran_compiled_code and not trace.has_bad_gradients:
                    note = "The loss and the gradients stayed finite when the step was run again eagerly."
        except Exception as error:
            note = f"The op is unknown, because traindbg failed with {type(error).__name__}."
            job.guard.note(Gap("a replay", job.clock.step, f"{type(error).__name__}: {error}"), error)
        return None, note


def _innocence(this: Pass) -> int:
    return 0 if this.has_bad_loss else 1 if this.has_bad_gradients else 2


def _blame_update(
    optimizer: Cell | None, worse: Sequence[NonFiniteTensor], place: Place, *, is_compiled: bool = False
) -> Cause:
    weight, _, stats = worse[0]
    is_known = optimizer is not None and not is_compiled
    subject = type(optimizer).__name__ if is_known else "The compiled step" if is_compiled else "A write"
    extent = f"{share(stats.non_finite, stats.size)} of" if stats.size > 1 else " in"
    message = f"{subject} left {kinds(stats)}{extent} {weight.name.name}"
    advice = "Check the learning rate and its schedule, and that `eps` is above 0 in the weights' dtype."
    finding = non_finite_finding(
        f"{message}, though its gradient was finite." if is_known else f"{message}.",
        "optimizer",
        subject.lower() if is_known else None,
        place,
        advice=advice if is_known else "" if is_compiled else "Check what assigns to it, or loads it.",
        model=weight.name.model,
        module=weight.name.module,
        parameters=[each.weight.name.name for each in worse[:_MAX_NAMED_PARAMETERS]],
        trend=[weight.name.name, weight.gradient.name],
    )
    return Cause(finding)
