"""The gate: judges gradients before an optimizer applies them, and weights after."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import is_
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.faults.detector import NonFiniteDetector
from traindbg.adapters.torch.faults.investigation import has_bad_loss
from traindbg.adapters.torch.faults.unwaited import FlaggedUpdates, Unwaited
from traindbg.adapters.torch.job import EngineUpdate, TorchJob, Update
from traindbg.core.records import SHARD_NORM
from traindbg.runtime.clock import rate_name
from traindbg.runtime.frames import Place, variable_name
from traindbg.runtime.framework import Number
from traindbg.runtime.job_events import GATE
from traindbg.runtime.models import Named, NonFiniteTensor, Weight
from traindbg.runtime.pending_rows import Norm

# A streak is examined once it is this long with the scale below 1, or much longer whatever the scale.
SHORTEST_STREAK = 8
LONG_STREAK = 64


class SkipStreak:
    """The updates of one optimizer that a loss scaler has skipped in a row."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._length = 0
        self._first_step = 0
        self._first_scale = 0.0
        self._examine_at = SHORTEST_STREAK

    def skipped(
        self,
        detector: NonFiniteDetector,
        step: int,
        scale: Number | None,
        non_finite: list[NonFiniteTensor],
        place: Place,
        skipper: str,
    ) -> None:
        scale = float(1.0 if scale is None else scale)
        if not self._length:
            self._first_step, self._first_scale = step, scale
        self._length += 1
        is_long = self._length >= LONG_STREAK
        if detector.faults.is_non_finite or self._length < self._examine_at or not (scale < 1 or is_long):
            detector.settle(f"{skipper} skipped the update, so the weights are unharmed.")
            return
        # Zeros are backpropagated: what is non-finite even then, no scale can cure.
        cause = detector.investigate(non_finite, place, zero_seed=True, job_is_over=False)
        is_incurable = cause.reproduced or (cause.replay_when_over and any(map(has_bad_loss, detector.passes)))
        if not (is_incurable or (is_long and scale < 1)):
            self._examine_at = self._length + SHORTEST_STREAK
            return
        note = (
            f"{skipper} has skipped all {self._length} updates since step {self._first_step}, and its scale has gone "
            f"from {self._first_scale:g} to {scale:g}. No scale cures this, so training has stopped."
        )
        finding = replace(cause.finding, last_step=step, occurrences=self._length)
        detector.faults.report(replace(cause, finding=finding), self._first_step, note)


_NOWHERE = Place()  # Finding the user's line is left to the steps that need it.
# Why an update can't be skipped on an order.
_COPIES = "DeepSpeed updates copies of the weights"
_CLOSURE = "the optimizer has run its closure before in this step, and has moved the weights"


class _Update(NamedTuple):
    """When and where an optimizer stepped."""

    step: int
    place: Place


@dataclass
class _Known:
    """What is kept about one optimizer."""

    suffix: str  # Of its scalars' names: nothing for the first optimizer, then `#2`.
    streak: SkipStreak = field(default_factory=SkipStreak)
    unchecked: _Update | None = None  # Its latest update, where the weights are on a device.
    unowned: dict[int, Named] = field(default_factory=dict)  # Its parameters that no model holds.
    held: set[int] = field(default_factory=set)  # The parameters that it updates by way of copies.
    # Its parameters, and their names as of this count of changes to the models.
    parameters: list[Tensor] = field(default_factory=list)
    named: list[Named] = field(default_factory=list)
    changes: int = -1
    read_at: int = 0  # The first step whose update may have gone unchecked.
    shares: tuple[list[Named], list[float] | None] | None = None  # This rank's, of the squares of these gradients.


class Gate:
    """Gives each update's gradients their rows and scalars, and has the detector judge them."""

    def __init__(self, job: TorchJob, detector: NonFiniteDetector) -> None:
        self._job, self._detector = job, detector
        self._known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()
        self._dropped_step = -1
        self._flagged = FlaggedUpdates(job)
        self._unwaited: tuple[Unwaited, Optimizer, _Update | None] | None = None  # With the update before it.
        job.torch_events.update_ready.subscribe(GATE, self._check_gradients)
        job.torch_events.update_applied.subscribe(GATE, self._check_weights)
        job.torch_events.gradients_clipped.subscribe(GATE, self._record_unclipped_norm)
        job.events.update_skipped.subscribe(GATE, self._drop_updates)
        job.events.job_ended.subscribe(GATE, self._finish)

    def unowned(self) -> dict[str, Tensor]:
        return {weight.name.name: tensor for known in self._known.values() for weight, tensor in known.unowned.values()}

    def _record_unclipped_norm(
        self, _op: str, _parameters: object, _limit: object, norm: Tensor | None, _: object
    ) -> None:
        if norm is not None and (value := self._job.buffer.number(norm)) is not None:
            self._job.buffer.add_scalar("grad_norm_before_clip", value)

    def _drop_updates(self) -> None:
        self._dropped_step = self._job.clock.step

    def _check_gradients(self, update: Update) -> None:
        if self._job.clock.step != self._dropped_step or update.is_skipped:
            self._judge(update)
        if self._job.clock.step == self._dropped_step and not update.is_skipped:
            _withhold_gradients(update)

    def _judge(self, update: Update) -> None:
        """All that can be done before the wait is, since the device stands idle from then until the update."""
        optimizer, job, engine = update.optimizer, self._job, update.engine
        known = self._know(optimizer)
        update.evaluations += 1
        if self._unwaited is not None:
            self._judge_unwaited()
        if engine is None:
            named = self._named_parameters(optimizer, known)
            gradients = [tensor.grad for _, tensor in named]
        else:
            named, gradients = self._of_engine(engine)
            known.held = known.held or set(map(id, engine.parameters))
        has_budget = job.clock.sampling is not None
        with_weights = job.buffer.is_recording or (not has_budget and job.weights.are_late(named))
        measured = job.weights.measure(named, gradients, with_weights=with_weights)
        update.updated, is_scaled = measured.updated, update.scaler or engine or hasattr(optimizer, "found_inf")
        scale = self._note_scale(update, measured.norm) if is_scaled else None
        if update.evaluations == 1:
            self._record_rates(optimizer, known)
            job.events.gradients_ready.emit(named)
        norm = self._norm_scalar(update, known, measured.norm)
        if has_budget and (unwaited := self._flagged.begin(update, measured, self._detector.passes)):
            self._unwaited = unwaited, optimizer, known.unchecked
            self._detector.passes.clear()
            job.buffer.add_scalar(*norm)
            return

        worse, non_finite, _ = job.weights.judge(measured, fetch=bool(job.events.before_update.listeners))
        if non_finite and has_budget and not with_weights and update.evaluations == 1:
            worse = job.weights.check(named)
        if worse:
            self._check_last_update(worse)
        if with_weights:
            known.read_at = job.clock.step
        if non_finite and update.evaluations > 1:
            self._check_between_closures(update, named)
        if is_scaled and self._is_skipped(update, known, named, non_finite):
            skipper = "GradScaler" if engine is None else "DeepSpeed"
            known.streak.skipped(self._detector, job.clock.step, scale, non_finite, update.place, skipper)
            return
        known.streak.reset()
        job.buffer.add_scalar(*norm)
        if not non_finite:
            self._detector.before_update(non_finite, _NOWHERE, reevaluated=update.evaluations > 1)
        elif not self._detector.faults.pauses and (engine or not internals.applies_any_gradient(optimizer)):
            self._detector.before_unknown_update(optimizer, non_finite, named, update.place)
            update.updated = named
        else:
            # A line search may try a point, find it bad and back off.
            is_trial = update.evaluations > 1 and optimizer.defaults.get("line_search_fn") is not None
            self._detector.before_update(
                non_finite, update.place, is_trial=is_trial, reevaluated=update.evaluations > 1
            )
        if job.events.before_update.listeners:
            job.events.before_update.emit(_COPIES if engine else _CLOSURE if update.evaluations > 1 else None)

    def _note_scale(self, update: Update, rows: Norm) -> Number | None:
        buffer = self._job.buffer
        scale: Number | None = None
        if update.engine is not None and (scale := update.engine.loss_scale) is not None:
            buffer.unscale(rows.start, scale)
            buffer.add_scalar("loss_scale", scale)
        # A fused optimizer is handed gradients that are still scaled, and skips by itself.
        carried = getattr(update.optimizer, "grad_scale", None)
        if carried is not None and (carried := buffer.number(carried)) is not None:
            buffer.unscale(rows.start, carried)
        if update.scaler is not None and (current := internals.loss_scale(update.scaler)) is not None:
            scale = buffer.number(current)
            buffer.add_scalar("loss_scale", 1.0 if scale is None else scale)
        return scale

    def _is_skipped(self, update: Update, known: _Known, named: list[Named], non_finite: list[NonFiniteTensor]) -> bool:
        """By a loss scaler."""
        skipped = update.is_skipped
        if update.engine is not None and update.engine.loss_scale is not None:
            skipped = bool(non_finite)
        if (found_inf := getattr(update.optimizer, "found_inf", None)) is not None:
            skipped = (bool(non_finite) or not self._job.weights.are_late(named)) and bool(found_inf)
        if update.scaler is not None and internals.loss_scale(update.scaler) is not None:
            self._job.buffer.add_scalar(f"skipped{known.suffix}", float(skipped))
        return skipped

    def _check_between_closures(self, update: Update, named: list[Named]) -> None:
        moved = self._job.weights.check(named)
        if any(each.stats.nan for each in moved) or (moved and update.optimizer.defaults.get("line_search_fn") is None):
            self._detector.after_update(update.optimizer, moved, update.place, self._job.clock.step)
        else:
            for each in moved:  # A line search may back off from there.
                each.weight.non_finite = (0.0, 0.0, 0.0)

    def _judge_unwaited(self, *, ended: bool = False) -> None:
        assert self._unwaited is not None
        (unwaited, optimizer, before), self._unwaited = self._unwaited, None
        non_finite = unwaited.non_finite()
        if non_finite and ended:
            self._job.incidents.prepare_to_halt()  # Its last update was withheld.
        with self._detector.judging(unwaited.passes, unwaited.step):
            if non_finite:
                self._know(optimizer).unchecked = before
                self._check_last_update(self._job.weights.check(unwaited.named), ended=ended)
            self._detector.before_update(non_finite, unwaited.place, ended=ended)

    def _norm_scalar(self, update: Update, known: _Known, norm: Norm) -> tuple[str, Norm]:
        """The norm of sharded gradients would take a collective, so each rank records its share of it."""
        name = "grad_norm"
        if self._job.ranks.size > 1:
            if known.shares is None or known.shares[0] is not update.updated:
                known.shares = update.updated, internals.shares_of_whole([tensor for _, tensor in update.updated])
            shares = known.shares[1]
            if shares is not None or (update.engine is not None and update.engine.is_sharded):
                is_aligned = shares is not None and len(shares) == norm.stop - norm.start
                name, norm = SHARD_NORM, norm._replace(shares=shares if is_aligned else None)
        return name + known.suffix, norm

    def _of_engine(self, engine: EngineUpdate) -> tuple[list[Named], list[Tensor | None]]:
        pairs = zip(engine.parameters, engine.gradients, strict=True)
        known = [((weight, each), gradient) for each, gradient in pairs if (weight := self._job.models.weight(each))]
        return [named for named, _ in known], [gradient for _, gradient in known]

    def _record_rates(self, optimizer: Optimizer, known: _Known) -> None:
        buffer = self._job.buffer
        for number, group in enumerate(optimizer.param_groups):
            rate = group.get("lr")
            rate = buffer.number(rate) if isinstance(rate, Tensor) else rate
            if rate is not None:
                buffer.add_scalar(rate_name(known.suffix, number), rate)

    def _check_weights(self, update: Update) -> None:
        job, optimizer = self._job, update.optimizer
        updated = update.updated
        job.events.weights_updated.emit(updated)
        # On a budget, a weight that this update breaks shows in the next step's gradients.
        known, step = self._know(optimizer), job.clock.step
        is_put_off = job.clock.sampling is not None and not job.clock.is_sampled(step + 1)
        if (is_put_off or job.weights.are_late(updated)) and not self._detector.awaits_update:
            known.unchecked = _Update(step, update.place)
        else:
            worse = job.weights.check(updated)
            self._detector.after_update(
                optimizer, worse, update.place if worse else _NOWHERE, step, since=known.read_at
            )
            known.unchecked, known.read_at = None, step + 1
        if update.engine is not None:
            job.buffer.add_scalar("skipped", float(was_skipped := update.engine.was_skipped()))
            if was_skipped:
                self._detector.update_was_skipped(job.clock.step)

    def _check_last_update(self, worse: list[NonFiniteTensor], *, ended: bool = False) -> None:
        """On a device or a budget, an update's result is seen only with the next gradients."""
        if self._job.clock.sampling and worse and self._detector.was_written_by_hand(worse[0].tensor):
            self._job.events.weights_worsened.emit(worse)
            return
        for optimizer, known in list(self._known.items()) if worse else ():
            held = known.held or {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            own = [each for each in worse if id(each.tensor) in held and (each.stats.nan or each.stats.pos_inf)]
            if own and known.unchecked is not None:
                step, place = known.unchecked
                self._detector.after_update(optimizer, own, place, step, since=known.read_at, ended=ended)

    def _finish(self, _: object) -> None:
        if self._unwaited is not None and not self._job.incidents.halted:
            self._judge_unwaited(ended=True)
        for optimizer, known in list(self._known.items()):
            if known.unchecked is not None and not self._job.incidents.halted:
                self._check_last_update(self._job.weights.check(self._named_parameters(optimizer, known)), ended=True)

    def _know(self, optimizer: Optimizer) -> _Known:
        known = self._known.get(optimizer)
        if known is None:
            known = self._known[optimizer] = _Known(self._job.clock.suffix_of(optimizer))
        return known

    def _named_parameters(self, optimizer: Optimizer, known: _Known) -> list[Named]:
        parameters = [*chain.from_iterable([group["params"] for group in optimizer.param_groups])]
        is_same = len(parameters) == len(known.parameters) and all(map(is_, parameters, known.parameters))
        if not (is_same and known.changes == self._job.models.changes):
            known.named = self._name_parameters(optimizer, known)
            is_whole = len(known.named) == len(parameters)  # One that no model holds is named once it has a gradient.
            known.parameters, known.changes = parameters, self._job.models.changes if is_whole else -1
        return known.named

    def _name_parameters(self, optimizer: Optimizer, known: _Known) -> list[Named]:
        models, named, unknown = self._job.models, [], []
        for group_number, group in enumerate(optimizer.param_groups):
            for number, parameter in enumerate(group["params"]):
                if (weight := models.weight(parameter)) is not None:
                    named.append((weight, parameter))
                elif id(parameter) in known.unowned:
                    named.append(known.unowned[id(parameter)])
                elif parameter.grad is not None:
                    unknown.append((f"param_groups{known.suffix}[{group_number}][{number}]", parameter))
        if unknown:
            models.find_owners([parameter for _, parameter in unknown])
        for position, parameter in unknown:
            weight = models.weight(parameter)
            if weight is None:
                weight = Weight.named(None, None, variable_name(parameter, sys._getframe()) or position)
                known.unowned[id(parameter)] = (weight, parameter)
            named.append((weight, parameter))
        return named


def _withhold_gradients(update: Update) -> None:
    """An optimizer leaves a parameter without a gradient alone, and its state too."""

    def put_back(parameter: Tensor, gradient: Tensor) -> None:  # The job may read it, and DDP's view its buckets.
        gradient.detach().zero_()
        parameter.grad = gradient

    update.updated = []
    for parameter in (each for group in update.optimizer.param_groups for each in group["params"]):
        if parameter.grad is not None:
            update.undo.append(partial(put_back, parameter, parameter.grad))
            parameter.grad = None
