"""Checks the gradients that an optimizer is called with, and the weights that it leaves."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import mindspore as ms

from traindbg.adapters.mindspore import internals
from traindbg.adapters.mindspore.detector import Detector
from traindbg.adapters.mindspore.framework import tensors_in
from traindbg.adapters.mindspore.internals import Cell
from traindbg.adapters.mindspore.job import MindSporeJob, Pass
from traindbg.adapters.mindspore.passes import PASSES
from traindbg.adapters.mindspore.rates import coming_rate, groups_of
from traindbg.runtime.clock import NO_OPTIMIZER, rate_name
from traindbg.runtime.frames import Place, place_of
from traindbg.runtime.framework import Tensor
from traindbg.runtime.job_events import GATE
from traindbg.runtime.models import Named, Weight
from traindbg.store.vitals import OPTIMIZER

RATES = "the learning rates"


@dataclass
class _Known:
    """An optimizer's parameters and their names, as of this count of changes to the models."""

    parameters: Any = None
    changes: int = -1
    named: list[Named] = field(default_factory=list)


class Updates:
    """Gives each update's gradients their rows and scalars, has the detector judge them, and tells the clock."""

    def __init__(self, job: MindSporeJob, detector: Detector) -> None:
        self._job, self._detector = job, detector
        self._known: weakref.WeakKeyDictionary[Cell, _Known] = weakref.WeakKeyDictionary()
        self._unowned: dict[str, Weight] = {}
        self._dropped_step = -1
        self._overflowed: tuple[Pass, list[Tensor | None]] | None = None  # The job may yet apply it, or skip it.
        self._unchecked: tuple[Cell, int, Place] | None = None  # The latest update, on a budget.
        protect = job.guard.protect
        self._begin, self._end = protect(PASSES, self._begin_update), protect(PASSES, job.clock.optimizer_ended)
        self._before, self._after = protect(GATE, self._check_gradients), protect(GATE, self._check_weights)
        self.rates_of = protect(RATES, self._rates_of)
        job.events.update_skipped.subscribe(GATE, self._drop_updates)
        job.events.model_entering.subscribe(GATE, self._count_skipped_step, order=-2)
        job.events.weights_worsened.subscribe(GATE, self._weights_worsened)
        job.events.job_ended.subscribe(GATE, self._finish)
        job.cell_events.backward_ended.subscribe(GATE, self._backward_ended, order=1)

    def wrap_init(self, original: Callable[..., Any]) -> Callable[..., Any]:
        job = self._job

        def __init__(optimizer: Cell, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if job.framework.thread is not None:
                job.guard.protect(PASSES, job.clock.optimizer_exists)(optimizer)
                job.cell_events.optimizer_made.emit(optimizer)

        return __init__

    def call(self, original: Callable[..., Any], optimizer: Cell, args: Any, kwargs: Any, caller: FrameType) -> Any:
        job = self._job
        if job.rerun is not None:
            job.rerun.before_update()
        if not job.claim():
            return original(optimizer, *args, **kwargs)
        internals.wait()
        self._begin(optimizer)
        place, result = place_of(caller), True
        try:
            named = self._before(optimizer, args[0] if args else next(iter(kwargs.values()), ()), place)
        finally:
            job.framework.gradients = {}
        if job.clock.step != self._dropped_step:
            with job.framework.muted():
                result = original(optimizer, *args, **kwargs)
            if named is not None:
                internals.wait()
                self._after(optimizer, named, place)
        self._end(optimizer)
        return result

    def named(self, optimizer: Cell) -> list[Named]:
        known = self._known.get(optimizer) or self._known.setdefault(optimizer, _Known())
        if known.parameters is not optimizer.parameters or known.changes != self._job.models.changes:
            known.named = self._name(list(optimizer.parameters))
            known.parameters, known.changes = optimizer.parameters, self._job.models.changes
        return known.named

    def add_rates(self, optimizer: Cell, rates: list[float | None] | None) -> None:
        suffix = self._job.clock.suffix_of(optimizer)
        for number, rate in enumerate(rates or ()):
            if rate is not None:
                self._job.buffer.add_scalar(rate_name(suffix, number), rate)

    def _rates_of(self, optimizer: Cell) -> list[float | None]:
        with self._job.framework.muted():
            return [coming_rate(optimizer, group.rate) for group in groups_of(optimizer)]

    def _name(self, parameters: list[Tensor]) -> list[Named]:
        models = self._job.models
        if unknown := [each for each in parameters if models.weight(each) is None]:
            models.find_owners(unknown)
        return [(models.weight(each) or self._unowned_weight(each), each) for each in parameters]

    def _unowned_weight(self, parameter: Tensor) -> Weight:
        name = str(getattr(parameter, "name", "parameter"))
        return self._unowned.get(name) or self._unowned.setdefault(name, Weight.named(None, None, name))

    def _begin_update(self, optimizer: Cell) -> None:
        self._overflowed = None
        self._job.incidents.refuse_if_halted()
        self._job.timer.advance(OPTIMIZER)
        self._job.clock.optimizer_begins(optimizer)

    def _drop_updates(self) -> None:
        self._dropped_step = self._job.clock.step

    def _check_gradients(self, optimizer: Cell, given: Any, place: Place) -> list[Named] | None:
        """Returns the weights, if they are to be checked afterwards."""
        job, named, detector = self._job, self.named(optimizer), self._detector
        if not isinstance(given, tuple | list) or len(given) != len(named):
            return None  # The optimizer raises, or takes something else.
        gradients = [each if isinstance(each, ms.Tensor) else None for each in given]
        suffix = job.clock.suffix_of(optimizer)
        measured = job.weights.measure(named, gradients, with_weights=job.buffer.is_recording)
        if (scale := vars(optimizer).get("loss_scale", 1.0)) != 1.0 and isinstance(scale, float):
            job.buffer.unscale(measured.norm.start, scale)
        self.add_rates(optimizer, self.rates_of(optimizer))
        job.buffer.add_scalar(f"grad_norm{suffix}", measured.norm)
        if detector.passes and detector.passes[-1].is_skippable:
            job.buffer.add_scalar(f"skipped{suffix}", 0.0)
        self._offer(named, gradients)
        worse, non_finite, _ = job.weights.judge(measured, fetch=False)
        if non_finite and self._unchecked is not None:
            worse = worse or job.weights.check(named)
        if worse:
            self._weights_worsened(worse)
        applies_any = internals.is_mindspores(type(optimizer).construct)
        detector.before_update(non_finite, place, applies_any=applies_any)
        job.events.before_update.emit(None)
        # On a budget, a weight that this update breaks shows in the next step's gradients.
        is_put_off = job.clock.sampling is not None and not (non_finite or job.clock.is_sampled(job.clock.step + 1))
        self._unchecked = (optimizer, job.clock.step, place) if is_put_off else None
        return None if is_put_off else named

    def _offer(self, named: list[Named], gradients: list[Tensor | None]) -> None:
        job = self._job
        if job.clock.is_inspected or job.events.before_update.listeners:
            pairs = zip(named, gradients, strict=True)
            job.framework.gradients = {id(each): gradient for (_, each), gradient in pairs if gradient is not None}
        job.events.gradients_ready.emit(named)

    def _check_weights(self, optimizer: Cell, named: list[Named], place: Place) -> None:
        self._job.events.weights_updated.emit(named)
        self._detector.after_update(optimizer, self._job.weights.check(named), place, self._job.clock.step)

    def _weights_worsened(self, worse: Any, *, ended: bool = False) -> None:
        optimizer, step, place = self._unchecked or (None, self._job.clock.step, place_of(sys._getframe()))
        self._detector.after_update(optimizer, worse, place, step, ended=ended)

    def _backward_ended(self, this: Pass, given: Any) -> None:
        job = self._job
        if not this.weights:
            return
        if job.clock.driver == "backward" or (this.is_skippable and this.has_bad_gradients):
            gradients: list[Tensor | None] = [*tensors_in(given)[-len(this.weights) :]]
            if len(gradients) != len(this.weights):
                gradients = [None] * len(this.weights)
            if job.clock.driver == "backward":
                self._end_without_optimizer(this, gradients)
            else:
                self._overflowed = this, gradients

    def _end_without_optimizer(self, this: Pass, gradients: list[Tensor | None]) -> None:
        job, named = self._job, self._name(this.weights)
        found = job.weights.examine(named, gradients, fetch=False)
        job.buffer.add_scalar("grad_norm", found.norm)
        self._offer(named, gradients)
        try:
            self._detector.before_update(found.gradients, this.call.place, applies_any=False)
            job.events.before_update.emit(NO_OPTIMIZER)
        finally:
            job.framework.gradients = {}
        job.clock.end_step()

    def _count_skipped_step(self, _: object) -> None:
        """The job goes on without the update, as a loss scaler's user does."""
        if self._overflowed is not None:
            (this, gradients), self._overflowed, job = self._overflowed, None, self._job
            bad = job.weights.examine(self._name(this.weights), gradients, fetch=False).gradients
            job.buffer.add_scalar("skipped", 1.0)
            self._detector.skipped(this, bad)
            job.clock.end_step()

    def _finish(self, error: BaseException | None) -> None:
        job = self._job
        if self._unchecked is not None and job.can_run_ops and error is None and not job.incidents.halted:
            self._weights_worsened(job.weights.check(self.named(self._unchecked[0])), ended=True)
