"""Decides whether a non-finite value does harm, and when to look for its cause."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.faults.investigation import GradientEdit, Investigation, has_bad_loss, held_data
from traindbg.adapters.torch.faults.updates import UpdateBackup, blame_update
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.kernels.table import measure
from traindbg.adapters.torch.taping.calls import BackwardPass, Call, Result, calls_behind, calls_of
from traindbg.core.records import NAN, NEG_INF
from traindbg.runtime.frames import Place, Site, place_of
from traindbg.runtime.framework import Cause, LateNumber, SentRows
from traindbg.runtime.job_events import GATE
from traindbg.runtime.models import Named, NonFiniteTensor

# Past either limit, the gradients are checked on any device.
MAX_PASSES = 128
MAX_HELD_BYTES = 128 << 20
GRADIENTS_WERE_FINITE = "Its gradients were finite, so the weights are unharmed."
_ALWAYS_REPLAYED = 4  # Harmless losses. After that, only the 8th, 16th, 32nd... is.
_UNDONE = "The optimizer applied them. The job was halted and that update undone, so the weights are clean."
_SKIPPED_ON_A_FLAG = (
    "The optimizer skipped that update and the job was halted before the next, so the weights are clean."
)
_MOST_SKIPPED = 32
_MAX_UNUSED_LOSSES = 16
_MAX_LOSS_SITES = 1024
_NAN_ERROR = re.compile(r"\bnan|\binf\b|infinit|non.?finite|not finite|between 0 and 1", re.IGNORECASE)


def _is_worth_replaying(count: int) -> bool:
    return count <= _ALWAYS_REPLAYED or count & (count - 1) == 0


class NonFiniteDetector:
    """Keeps the step's backward passes until their gradients have been applied or dropped, and judges them then."""

    def __init__(self, job: TorchJob) -> None:
        self.faults = job.faults
        self.passes: list[BackwardPass] = []
        self.edit: GradientEdit | None = None
        self.non_finite_by_hand: tuple[Cause, int] | None = None  # Between updates. It is a fault once it does harm.
        # By storage: in-place ops between updates, with their step.
        self.writes: dict[int, tuple[str, Place, int]] = {}
        self._job = job
        self._unused_losses: list[BackwardPass] = []
        self._loss_sites: set[Site | None] = set()
        self._harmless = 0
        self._trial: Cause | None = None  # Of non-finite gradients that the running optimizer may yet leave unused.
        self._backup: UpdateBackup | None = None
        self._trials = 0
        self._unapplied: tuple[Cause, int, int] | None = None  # The cause, first step and count of such in a row.
        self._raised_in: Call | None = None
        self._keeps_passes = True
        self._earlier_step: int | None = None  # While an earlier step's passes are being judged.
        self._checking: tuple[SentRows, int] | None = None  # A device's gradients, as of this many passes.
        events = job.torch_events
        job.events.step_ended.subscribe(GATE, self._end_step)
        job.events.job_ended.subscribe(GATE, self._check_ending, order=1)
        events.backward_begins.subscribe(GATE, self._backward_begins, order=-1)
        events.backward_ended.subscribe(GATE, self._backward_ended, order=1)
        events.value_read.subscribe(GATE, self._value_read)
        events.model_raised.subscribe(GATE, self._model_raised)
        events.before_zero_grad.subscribe(GATE, self._before_zero_grad)

    def _backward_begins(self, backward: BackwardPass, _: object) -> None:
        for call in calls_behind(backward.roots, lambda call: call.requires_grad):
            call.backpropagated |= backward.frees_graph or call.is_scalar
            is_loss = backward.loss is not None and (call.is_scalar or call.kind == "model")
            if is_loss and len(self._loss_sites) < _MAX_LOSS_SITES:
                self._loss_sites.add(call.place.site)
        if self._keeps_passes:
            self.passes.append(backward)

    def _backward_ended(self, *_: object) -> None:
        """Under accumulation, drops the passes so far if they left the gradients finite."""
        job = self._job
        if len(self.passes) < 2 or not self._keeps_passes or job.clock.driver == "backward":
            return
        is_full = len(self.passes) >= MAX_PASSES or job.tape.held_bytes >= MAX_HELD_BYTES
        # Even small inputs, kept for long, fragment the host's heap. But on a device looking has its price, and
        # sharded gradients may not be there yet.
        if not is_full and (job.clock.is_mid_update or job.ranks.is_joined):
            return
        groups = (group for optimizer in job.clock.optimizers for group in optimizer.param_groups)
        gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
        if not (gradients and job.buffer.rows_arrive_late(gradients[0])):
            if gradients or is_full:
                self._drop_passes(len(self.passes), are_finite=not job.buffer.check(gradients)[1])
        elif is_full:
            # The answer is read after the next pass, which keeps the device busy meanwhile.
            if (earlier := self._checking) is not None:
                self._drop_passes(earlier[1], are_finite=not earlier[0].result()[:, NAN : NEG_INF + 1].any())
            self._checking = job.framework.measure_later(gradients), len(self.passes)

    def _drop_passes(self, count: int, *, are_finite: bool) -> None:
        if not are_finite:
            self._keeps_passes = False  # The guilty one is among those kept.
            return
        with self.judging(self.passes[:count], self.step):
            self.settle(GRADIENTS_WERE_FINITE)
        del self.passes[: min(count, len(self.passes) - 1)]  # The latest still stands for the step's batch.
        self._job.tape.held_bytes = 0

    @property
    def step(self) -> int:
        return self._job.clock.step if self._earlier_step is None else self._earlier_step

    @contextmanager
    def judging(self, passes: list[BackwardPass], step: int) -> Iterator[None]:
        """Within it, these stand for the passes so far."""
        own, self.passes, self._earlier_step = self.passes, passes, step
        try:
            yield
        finally:
            self.passes, self._earlier_step = own, None

    def _value_read(self, tensor: Any, caller: FrameType) -> None:
        """The job may be about to skip a loss that is not finite."""
        if type(tensor) is not Tensor or (result := self._job.tape.result_of(tensor)) is None:
            return
        if result.call.name in ("detach", "data") and isinstance(source := result.call.operands[0], Result):
            result = source
        if result.requires_grad and not result.call.backpropagated and tensor.numel() == 1:
            loss = BackwardPass([result], [None], place_of(caller), self._job.buffer.number(tensor))
            may_be_bad = isinstance(loss.loss, LateNumber) or has_bad_loss(loss)
            if may_be_bad and not any(known.roots[0] is result for known in self._unused_losses):
                self._unused_losses.append(loss)
                if len(self._unused_losses) >= _MAX_UNUSED_LOSSES:
                    self._settle_unused_losses()

    def _model_raised(self, call: Call) -> None:
        self._raised_in = call

    def _before_zero_grad(self) -> None:
        if not self.passes:
            return
        self.settle("The job cleared its gradients without applying them, so the weights are unharmed.", unused=False)
        self._keeps_passes, self._checking = True, None
        if len(self.passes) > MAX_PASSES // 2:
            self.passes.clear()

    def was_written_by_hand(self, weight: Tensor) -> bool:
        """Since the update before the step that is being judged."""
        write = self.writes.get(internals.storage_id(weight))
        return write is not None and write[2] >= self.step

    @property
    def awaits_update(self) -> bool:
        """Whether the running update has to be checked at once, even if that takes a wait."""
        return self._trial is not None

    def before_unknown_update(
        self, optimizer: Optimizer, non_finite: Sequence[NonFiniteTensor], updated: Sequence[Named], place: Place
    ) -> None:
        """The optimizer is not torch's own, and may skip or mend these gradients. Only its result will tell."""
        if self.faults.is_non_finite:
            return
        self._trials += 1
        is_rare = _is_worth_replaying(self._trials)
        self._trial = self._investigation(non_finite).run(place, self.edit, job_is_over=False, replays=is_rare)
        if is_rare and self.faults.halts:
            self._backup = UpdateBackup.take(optimizer, (tensor for _, tensor in updated))

    def before_update(
        self,
        non_finite: Sequence[NonFiniteTensor],
        place: Place,
        *,
        is_trial: bool = False,
        reevaluated: bool = False,
        ended: bool = False,
    ) -> None:
        if not non_finite:
            self.faults.is_non_finite, self._unapplied = False, None
            self.settle(GRADIENTS_WERE_FINITE)
        elif is_trial:
            self._trial = self._trial or self.investigate(non_finite, place, job_is_over=False)
        elif not self.faults.is_non_finite:
            clean = not any(each.weight.non_finite and each.weight.non_finite[0] for each in non_finite)
            step, halts = self.step, self.faults.halts
            cause, step = self.non_finite_by_hand or (self.investigate(non_finite, place, job_is_over=halts), step)
            clean = clean and not (cause.state_is_non_finite or self.non_finite_by_hand)
            note = _SKIPPED_ON_A_FLAG if clean and self._earlier_step is not None else None
            self.faults.report(cause, step, note, weights_are_clean=clean, at_gate=True, ended=ended)
        for backward in self.passes:
            backward.judged = True
        if reevaluated:
            self.passes.clear()

    def after_update(
        self,
        optimizer: Optimizer,
        worse: Sequence[NonFiniteTensor],
        place: Place,
        step: int,
        *,
        since: int | None = None,
        ended: bool = False,
    ) -> None:
        """The weights were last known to be finite before the update of step `since`."""
        trial, backup, self._trial, self._backup = self._trial, self._backup, None, None
        if worse and not self.faults.is_non_finite:
            cause = trial or replace(
                blame_update(optimizer, worse, place), data=self.batch() if step == self._job.clock.step else {}
            )
            if not trial and since is not None and since < step and self._job.clock.sampling:
                note = f"On a budget the weights were last read in step {since}, so an earlier update may have done it."
                cause = replace(cause, finding=replace(cause.finding, notes=[*cause.finding.notes, note]))
            if backup is not None:
                backup.restore()
            self.faults.report(cause, step, _UNDONE if backup else None, weights_are_clean=bool(backup), ended=ended)
        elif trial is not None and (unjudged := [each for each in self.passes if not each.judged]):
            self._note_unapplied(trial, unjudged, step)

    def _note_unapplied(self, cause: Cause, passes: list[BackwardPass], step: int) -> None:
        first, since, count = self._unapplied or (cause, step, 0)
        self._unapplied = first, since, count + 1
        for backward in passes:
            backward.judged = True
        if any(map(has_bad_loss, passes)) and not _is_worth_replaying(self._trials):
            self.faults.warn_again(step)
        elif any(map(has_bad_loss, passes)):
            self.faults.warn(cause, step, "The optimizer skipped or mended its gradients, so the weights are unharmed.")

    def investigate(
        self, non_finite: Sequence[NonFiniteTensor], place: Place, *, job_is_over: bool, zero_seed: bool = False
    ) -> Cause:
        return self._investigation(non_finite, zero_seed=zero_seed).run(place, self.edit, job_is_over=job_is_over)

    def _investigation(self, non_finite: Sequence[NonFiniteTensor], *, zero_seed: bool = False) -> Investigation:
        if not any(each.suspect for each in self.passes):
            for backward in self.passes[-1:]:  # Where rows arrive late, only now is it worth asking.
                backward.suspect = self._job.buffer.first_non_finite("output_grad") is not None
        job = self._job
        lacks_rows = job.clock.sampling and (self._earlier_step is not None or not job.buffer.is_recording)
        return Investigation(job, self.passes, non_finite, zero_seed=zero_seed, fills=self.step if lacks_rows else None)

    def update_was_skipped(self, step: int) -> None:
        """A trainer has said so. It may be left to skip a few bad batches, but training has stopped if it skips all."""
        if self._unapplied is None or self.faults.is_non_finite:
            return
        cause, since, count = self._unapplied
        if count >= _MOST_SKIPPED:
            note = f"All {count} updates since step {since} were skipped as non-finite, so training has stopped."
            finding = replace(cause.finding, last_step=step, occurrences=count)
            self.faults.report(replace(cause, finding=finding), since, note)

    def settle(self, consequence: str, *, unused: bool = True) -> None:
        """Warns of the non-finite losses so far, which are now known to have done no harm."""
        for backward in self.passes:
            if not backward.judged and has_bad_loss(backward):
                self._warn(backward, consequence)
            backward.judged = True
        if unused and self._unused_losses:
            self._settle_unused_losses()

    def _check_ending(self, error: BaseException | None) -> None:
        if self._job.incidents.halted or self.faults.is_non_finite:
            return
        if isinstance(error, Exception) and (failed := self._what_failed(error)) is not None:
            cause = Investigation(self._job, [failed]).run(failed.place, job_is_over=True)
            if cause.reproduced:
                consequence = f"The job then failed with {type(error).__name__}."
                self.faults.report(cause, self._job.clock.step, consequence, ended=True)
                return
        if not isinstance(error, KeyboardInterrupt):
            self.settle("The job ended without applying its gradients.")

    def _what_failed(self, error: Exception) -> BackwardPass | None:
        """Where the job raised because of a NaN, as `torch.distributions` and users' own checks do."""
        bad_losses = [each for each in (*self.passes, *self._unused_losses) if has_bad_loss(each) and not each.judged]
        if bad_losses:
            return bad_losses[-1]
        if not _NAN_ERROR.search(str(error)):
            return None
        results = sorted(self._job.tape.live_results(), key=lambda result: -result.call.number)
        if self._raised_in is not None and all(self._raised_in.number > result.call.number for result in results[:1]):
            return BackwardPass([], [], self._raised_in.place, None, self._raised_in, raised=True)
        for result in results:
            tensor = internals.dereference(result.original)
            if tensor is not None and (stats := measure(tensor)) is not None and stats.nan:
                return BackwardPass([result], [None], result.call.place, None, raised=True)
        return None

    def _settle_unused_losses(self) -> None:
        """A scalar is a loss if the line that made it has made one before. Otherwise it may be any metric."""
        losses, self._unused_losses = self._unused_losses, []
        for loss in losses:
            call = calls_of(loss)[-1]
            if not call.backpropagated and call.place.site in self._loss_sites and has_bad_loss(loss):
                self._warn(loss, "The job did not backpropagate this loss, so the weights are unharmed.")

    def _warn(self, backward: BackwardPass, consequence: str) -> None:
        if self.faults.is_non_finite:
            return
        self._harmless += 1
        step = self.step
        if _is_worth_replaying(self._harmless):
            cause = Investigation(self._job, [backward]).run(backward.place, job_is_over=False)
            self.faults.warn(cause, step, consequence)
        else:
            self.faults.warn_again(step)

    def batch(self) -> dict[str, Tensor]:
        return held_data(self.passes[-1]) if self.passes else {}

    def _end_step(self) -> None:
        self.passes.clear()
        self.edit = self.non_finite_by_hand = self._raised_in = self._checking = None
        self._keeps_passes = True
