"""Finds the cause of a non-finite loss or gradient: by replay, or else from the step's statistics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from traindbg.adapters.torch.faults.late_statistics import fill_in_statistics
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.replay.answers import decode_answer, encode_answer
from traindbg.adapters.torch.replay.blame import ReplayedCause, explain, guilty_event, reproduce
from traindbg.adapters.torch.replay.player import TapedStep
from traindbg.adapters.torch.replay.reruns import Reruns
from traindbg.adapters.torch.replay.tracer import Outcome, ReplayPlan
from traindbg.adapters.torch.taping.calls import BackwardPass, Held, calls_of
from traindbg.core.records import Gap
from traindbg.runtime.frames import Place
from traindbg.runtime.framework import Cause
from traindbg.runtime.models import NonFiniteTensor
from traindbg.runtime.statistics_blame import RECEIVED, blame_module, doubt_of, lateness, non_finite_finding

MAX_NAMED_PARAMETERS = 20
_LARGEST_KEPT_INPUT = 1 << 22  # Elements.
_RECEIVED_NOTE = (
    "No loss or module of this rank was non-finite, so it may have come with the other ranks' gradients. "
    "If a machine has a run folder of its own, copy that into this one."
)

GradientEdit = tuple[str, Place]  # An op that changed a gradient in place.


def has_bad_loss(backward: BackwardPass) -> bool:
    return backward.loss is not None and not math.isfinite(backward.loss)


def names_of(non_finite: Sequence[NonFiniteTensor]) -> list[str]:
    return [each.weight.name.name for each in non_finite[:MAX_NAMED_PARAMETERS]]


class Investigation:
    """Looks for the cause of one fault.

    A job that goes on and can't be forked gets the module from the step's statistics, and a cause that can be replayed
    once the job is over.
    """

    def __init__(
        self,
        job: TorchJob,
        passes: Sequence[BackwardPass],
        non_finite: Sequence[NonFiniteTensor] = (),
        *,
        zero_seed: bool = False,
        fills: int | None = None,
    ) -> None:
        """`non_finite` are the parameters with non-finite gradients; with none, the loss is what is blamed.

        `fills` is the step's number, if it has no statistics.
        """
        self._fills, self._began_in = fills, job.clock.step
        self._job, self._non_finite, self._zero_seed = job, non_finite, zero_seed
        self._passes = sorted(passes, key=lambda each: (each.judged, not (each.suspect or has_bad_loss(each))))
        self._obstacle: str | None = None

    def run(self, place: Place, edit: GradientEdit | None = None, *, job_is_over: bool, replays: bool = True) -> Cause:
        job, passes = self._job, self._passes
        with job.scope.muted(), job.ranks.at_fault():
            cause = self._replay(job_is_over=job_is_over) if replays else None
            self._obstacle = self._obstacle if replays else "such steps come too often to replay each"
            cause = self._with_trend(cause or self._from_statistics(place, edit))
        if job.ranks.size > 1:
            doubt = doubt_of(cause, job.buffer, has_bad_loss=any(map(has_bad_loss, passes)))
            notes = cause.finding.notes + [_RECEIVED_NOTE] * (doubt == RECEIVED)
            cause = replace(cause, finding=replace(cause.finding, doubt=doubt, notes=notes))
        if job_is_over or not (cause.reproduced or self._obstacle):
            return cause
        for call in () if cause.reproduced else (call for each in passes for call in calls_of(each)):
            for operand in call.operands:
                if not operand.requires_grad and math.prod(operand.shape) <= _LARGEST_KEPT_INPUT:
                    job.tape.copy_held(operand)  # The job may fill the same tensor with its next batch.
        return replace(cause, replay_when_over=self._replay_when_over)

    def _replay_when_over(self) -> Cause | None:
        cause = self._replay(job_is_over=True, others_are_here=False)
        return None if cause is None or cause.state_is_non_finite else self._with_trend(cause)

    def _with_trend(self, cause: Cause) -> Cause:
        finding = cause.finding
        trend = [] if finding.module is None else [f"{finding.module}:output"]
        if finding.phase == "backward":
            trend += [f"{name}_grad" for name in trend]
            finding = replace(finding, parameters=finding.parameters or names_of(self._non_finite))
        return replace(cause, finding=replace(finding, trend=trend))

    def _replay(self, *, job_is_over: bool, others_are_here: bool = True) -> Cause | None:
        try:
            is_suspect = lateness(self._job.buffer, has_bad_loss=any(map(has_bad_loss, self._passes))) != RECEIVED
            reruns = Reruns(
                self._job, self._passes, others_are_here=others_are_here and bool(self._non_finite), fetches=is_suspect
            )
            if job_is_over:
                with reruns.in_process() as steps:
                    cause = next(reversed(list(self._causes(steps))), None)
                    # In a later step, the weights have moved.
                    if cause and self._fills is not None and self._job.clock.step == self._began_in:
                        parameters, number, self._fills = [each.tensor for each in self._non_finite], self._fills, None
                        fill_in_statistics(self._job, steps[0], number, parameters)
            else:
                answer = reruns.in_fork(self._answers)
                cause, self._obstacle = (None, None) if answer is None else decode_answer(answer)
            self._obstacle = reruns.obstacle or self._obstacle
            return cause
        except Exception as error:
            self._obstacle = f"traindbg failed with {type(error).__name__}: {error}"
            self._job.guard.note(Gap("a replay", self._job.clock.step, self._obstacle), error)
            return None

    def _answers(self, steps: list[TapedStep]) -> Iterator[bytes]:
        """In the forked child."""
        cause = None
        try:
            for cause in self._causes(steps):
                yield encode_answer(cause, None)
        except Exception as error:
            self._obstacle = f"traindbg failed with {type(error).__name__}: {error}"
        if cause is None:
            yield encode_answer(None, self._obstacle)

    def _causes(self, steps: list[TapedStep]) -> Iterator[ReplayedCause]:
        """Each says more than the one before."""
        parameters = [each.tensor for each in self._non_finite]
        loss_only: tuple[ReplayPlan, Outcome] | None = None
        self._obstacle = None
        for step in steps:
            plan, outcome = reproduce(ReplayPlan(step, parameters, zero_seed=self._zero_seed))
            self._obstacle = self._obstacle or outcome.rerun.obstacle
            if outcome.gradients and guilty_event(outcome) is not None:
                yield from explain(plan, outcome)
                return
            if outcome.loss is not None and loss_only is None:
                loss_only = plan, outcome
        yield from explain(*loss_only) if loss_only else ()

    def _from_statistics(self, place: Place, edit: GradientEdit | None) -> Cause:
        passes, non_finite = self._passes, self._non_finite
        guilty = next((each for each in passes if has_bad_loss(each)), None)
        suspect = guilty or next((each for each in passes if each.suspect), None)
        advice = "Look at the rows of this step with `traindbg sql`, or run it under `torch.autograd.detect_anomaly()`."
        if self._obstacle or not passes:
            note = f"The op is unknown, because {self._obstacle or 'no backward pass of this step was seen'}."
        elif (suspect or edit is None) and any(call.ran_compiled_code for each in passes for call in calls_of(each)):
            note = "The step stayed finite when it was replayed eagerly: only the compiled code makes this value."
            advice = 'Compile with `backend="aot_eager"`, or one block at a time, to find the part at fault.'
        elif suspect:
            note = (
                "A replay of the step stayed finite. The cause is then outside what a replay repeats: "
                "a kernel that is not deterministic, state that changed since, or failing hardware."
            )
        else:
            note = "A replay of the step gave finite gradients, so they went bad after the backward pass, or before it."
            advice = (
                "Check what edits the gradients (hooks, scaling, noise), and that `zero_grad` follows a skipped update."
            )
        place = suspect.place if suspect else place
        finding = blame_module(self._job.buffer, non_finite, place, has_bad_loss=bool(guilty), in_a_pass=bool(suspect))
        if edit is not None and non_finite and not suspect:
            message = f"{finding.message[:-1]} after {edit[0]} changed it in place."
            finding = non_finite_finding(message, "backward", *edit, model=finding.model)
            note, advice = "A replay of the backward pass gave finite gradients.", "Check this line for 0 / 0."
        return Cause(replace(finding, advice=advice, notes=[note]), held_data(suspect or next(iter(passes), None)))


def held_data(backward: BackwardPass | None) -> dict[str, Tensor]:
    data = {}
    for call in calls_of(backward) if backward else ():
        for position, operand in enumerate(call.operands):
            part = operand.part if isinstance(operand, Held) else None
            if not operand.requires_grad and (part or call.kind == "model") and (tensor := operand.tensor) is not None:
                data[part.name if part else f"{call.name}.input.{position}"] = tensor
    return data
