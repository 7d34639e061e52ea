"""Measures weights and their gradients."""

from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from traindbg.core.records import NAN, NEG_INF, Rows, Stats
from traindbg.runtime.framework import Framework, Stamp, Tensor
from traindbg.runtime.job_events import GATE, JobEvents
from traindbg.runtime.models import Named, NonFiniteTensor, Weight
from traindbg.runtime.pending_rows import Norm
from traindbg.runtime.step_buffer import RowGroup, StepBuffer

_CLEAN = (0.0, 0.0, 0.0)
_WEIGHT = itemgetter(0)
_MAX_PLANS = 256
_LONGEST_UNREAD = 64  # Recorded steps. A write that leaves no stamp, as through `data`, shows by then.


class _Plan:
    """What is kept about one list of weights, such as a model's or an optimizer's."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = RowGroup([each.name for each in weights])
        self.gradients = RowGroup([each.gradient for each in weights])
        # For frozen weights:
        self.stamps: list[Stamp] = []
        self.values: NDArray[np.float64] | None = None  # Their rows under these stamps.
        self.trust = 0  # For how many steps a reading serves. It doubles with each that agrees with the one before.
        self.uses = 0


class Measured(NamedTuple):
    """The rows that were added before an update, whose values may still be on a device."""

    start: int
    weights: list[Named]  # Those that got a row here.
    norm: Norm  # Of the gradients' rows.
    updated: list[Named]  # Those that have a gradient.
    with_rows: list[Named]  # Those whose gradient got a row.


class Examination(NamedTuple):
    """What the check before an update found."""

    worse: list[NonFiniteTensor]  # Weights that have got non-finite values since they were last measured.
    gradients: list[NonFiniteTensor]
    norm: Norm


class Weights:
    """Gives weights and their gradients rows, and tells which have become non-finite.

    On the CPU, weights are measured as a model is called and checked again after the update.

    On a device either would be a wait, so both happen once, with the gradients, before the update.
    """

    def __init__(self, buffer: StepBuffer, framework: Framework, events: JobEvents) -> None:
        self._buffer, self._framework, self._sent = buffer, framework, events.rows_sent
        self.frozen: set[int] = set()  # The memory of weights whose earlier rows may serve again.
        self._deferred: list[list[Named]] = []
        self._plans: dict[tuple[Weight, ...], _Plan] = {}
        self._stepped: tuple[list[Named], _Plan] = [], _Plan(())  # An optimizer gives the same list in each step.
        self._awaited: dict[_Plan, int] = {}  # Frozen weights whose rows are on their way, and with which flush.

    def record(self, named: list[Named], *, may_defer: bool) -> list[NonFiniteTensor]:
        """Adds a row for each that has none in this step. Returns those that got worse."""
        if may_defer and self.are_late(named):
            self._deferred.append(named)
            return []
        start = len(self._buffer)
        measured = self._add(named)
        return self._worsened(self._buffer.non_finite_rows(start), start, measured)

    def measure(self, named: list[Named], gradients: list[Tensor | None], *, with_weights: bool) -> Measured:
        """Adds rows for the gradients, and for weights that have none yet. It never waits."""
        buffer, weights = self._buffer, []
        start = len(buffer)
        deferred, self._deferred = self._deferred, []
        for each in (*deferred, named) if with_weights else deferred:
            weights += self._add(each)
        middle = len(buffer)
        if named is not self._stepped[0]:
            self._stepped = named, self._plan_for(named)
        has_row = buffer.add_group(self._stepped[1].gradients, gradients)
        end = len(buffer)
        if end - middle == len(named):
            return Measured(start, weights, Norm(middle, end), named, named)
        updated = [pair for pair, gradient in zip(named, gradients, strict=True) if gradient is not None]
        return Measured(start, weights, Norm(middle, end), updated, list(compress(named, has_row)))

    def judge(self, measured: Measured, *, fetch: bool) -> Examination:
        """The step's one wait. `fetch` brings all of the step's rows to the host."""
        if fetch:
            self._buffer.wait_for_all_rows()
        bad, first = self._buffer.non_finite_rows(measured.start), measured.norm.start
        gradients = [NonFiniteTensor(*measured.with_rows[row - first], bad[row]) for row in bad if row >= first]
        worse = self._worsened(bad, measured.start, measured.weights) if measured.weights else []
        return Examination(worse, gradients, measured.norm)

    def examine(self, named: list[Named], gradients: list[Tensor | None], *, fetch: bool) -> Examination:
        with_weights = self._buffer.is_recording or self.are_late(named)
        return self.judge(self.measure(named, gradients, with_weights=with_weights), fetch=fetch)

    def check(self, named: list[Named]) -> list[NonFiniteTensor]:
        """Returns those that got worse, and leaves no rows. Waits for the device."""
        added, bad = self._buffer.check([tensor for _, tensor in named])
        return self._worsened(bad, 0, named if added is None else list(compress(named, added)))

    def are_late(self, named: list[Named]) -> bool:
        return bool(named) and self._buffer.rows_arrive_late(named[0][1])

    def read_frozen_again(self) -> None:
        """For a write that may leave no stamp."""
        for plan in self._plans.values():
            plan.stamps = []

    def _plan_for(self, named: list[Named]) -> _Plan:
        weights = tuple(map(_WEIGHT, named))
        if (plan := self._plans.get(weights)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[weights] = _Plan(weights)
        return plan

    def _add(self, named: list[Named]) -> list[Named]:
        """Returns those that got a row, in the order of their rows."""
        calls = self._buffer.calls
        plan = self._plan_for(named)
        if any(known := list(map(calls.get, plan.weights.names))):
            if all(known):
                return []
            plan = self._plan_for(named := [pair for pair, count in zip(named, known, strict=True) if not count])
        tensors = [tensor for _, tensor in named]
        if (stamps := self._framework.frozen_stamps(tensors)) is None:
            return list(compress(named, self._buffer.add_group(plan.weights, tensors)))
        frozen = [pair for pair, stamp in zip(named, stamps, strict=True) if stamp is not None]
        trained = [pair for pair, stamp in zip(named, stamps, strict=True) if stamp is None]
        return self._add_frozen(frozen, [stamp for stamp in stamps if stamp is not None]) + self._add(trained)

    def _add_frozen(self, named: list[Named], stamps: list[Stamp]) -> list[Named]:
        plan, tensors = self._plan_for(named), [tensor for _, tensor in named]
        if stamps != plan.stamps:
            plan.stamps, plan.values, plan.trust = stamps, None, 0
            self._awaited.pop(plan, None)
            self.frozen = {memory for each in self._plans.values() for _, memory in each.stamps}
        if plan.values is not None and plan.uses < plan.trust:
            plan.uses += 1
            self._buffer.add_known(plan.weights, tensors, plan.values)
        elif any(self._buffer.add_group(plan.weights, tensors)) and self._buffer.is_recording:
            self._awaited.setdefault(plan, self._buffer.flushes)
            self._sent.subscribe(GATE, self._keep_frozen_rows)
        return list(compress(named, plan.weights.has_row))

    def _keep_frozen_rows(self, rows: Rows) -> None:
        for plan, flushes in list(self._awaited.items()):
            labels = plan.weights.labels
            if self._buffer.flushes_arrived <= flushes:
                continue
            del self._awaited[plan]
            if labels and labels[0] in rows.labels:
                values = rows.values[(start := rows.labels.index(labels[0])) : start + len(labels)].copy()
                is_same = plan.values is not None and np.array_equal(values, plan.values, equal_nan=True)
                plan.trust, plan.uses = min(2 * plan.trust + 1, _LONGEST_UNREAD) if is_same else 0, 0
                plan.values = None if values[:, NAN : NEG_INF + 1].any() else values
        if not self._awaited:
            self._sent.unsubscribe(self._keep_frozen_rows)

    def _worsened(self, bad: dict[int, Stats], start: int, measured: list[Named]) -> list[NonFiniteTensor]:
        """A weight may hold -Inf on purpose, as a CRF's transitions do, so only a change is a fault."""
        worse: list[NonFiniteTensor] = []
        if not bad:
            for weight, _ in measured:
                weight.non_finite = _CLEAN
            return worse
        for row, (weight, tensor) in enumerate(measured, start):
            if row not in bad:
                weight.non_finite = _CLEAN
                continue
            stats, before = bad[row], weight.non_finite
            weight.non_finite = (stats.nan, stats.pos_inf, stats.neg_inf)
            if before is not None and any(map(float.__gt__, weight.non_finite, before)):
                worse.append(NonFiniteTensor(weight, tensor, stats))
        return worse
