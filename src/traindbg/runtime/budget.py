"""Takes statistics on as many steps as a share of the job's time pays for."""

import json
import math
import time

from traindbg.core.records import Rows
from traindbg.runtime.clock import Sampling, inspection_gap
from traindbg.runtime.cost import CostMeter, StepKind
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.ranks import SAMPLING_KEY, TICK_SECONDS

BUDGET = "the budget"
# So that a short job gets the inspections that its diagnoses need, its first seconds may take this much more.
START_SECONDS, START_ALLOWANCE = 3.0, 0.5
LONGEST_PERIOD = 4096
DENSE_STEPS = 8  # After anything unusual.
_DENSE_SHARE = 0.1  # Of the budget, the most that those take.
_UNTIMED = 1.4  # Calling the hooks and writing the rows add about this to what is timed.
_JUMP = 3.0  # Times the recent peak.
_PEAK_DECAY = 0.99
_LEAD_SECONDS = 4 * TICK_SECONDS  # For the other ranks to hear of a change.


class Budget:
    """Sets the clock's sampling. Among ranks, the first decides, and names a step from which all follow."""

    def __init__(self, job: WatchedJob, meter: CostMeter) -> None:
        self._job, self._clock, self._meter = job, job.clock, meter
        self._share = 0.0
        self._peaks: dict[str, float] = {}
        self._dense_from = 0  # No sooner may steps be dense again.
        self._planned = Sampling()
        self._change: tuple[int, Sampling] | None = None  # With the step from which it holds.
        self._posted: tuple[int, Sampling] | None = None
        self._since = 0, 0.0, 0.0  # A step, and the wall and processor time then.
        self._step_seconds = self._seconds = 0.0
        job.events.budget_changed.subscribe(BUDGET, self._set)
        job.guard.turned_off.subscribe("the end of the budget", self._give_up)
        self._set(job.options.budget)

    def _set(self, share: float | None) -> None:
        events, self._share = self._job.events, share or 0.0
        self._planned, self._change, self._since = Sampling(), None, (0, 0.0, 0.0)
        self._clock.sampling = self._planned if share else None
        self._meter.timed.subscribe_if(share, BUDGET, self._plan)
        events.rows_sent.subscribe_if(share, BUDGET, self._follow)
        events.ranks_tick.subscribe_if(share, BUDGET, self._exchange)

    def _give_up(self, part: str) -> None:
        if part == BUDGET and self._share:
            self._clock.sampling = Sampling()

    def _follow(self, rows: Rows) -> None:
        for name, value in rows.scalars:
            if name == "loss" or name.startswith("grad_norm"):
                size, peak = abs(value), self._peaks.get(name, math.inf)
                if not size <= _JUMP * peak:
                    self._look_closely()
                if size < math.inf:
                    self._peaks[name] = size if peak == math.inf else max(size, peak * _PEAK_DECAY)
        if (change := self._change) is not None and self._clock.step + 1 >= change[0]:
            self._clock.sampling, self._change = change[1], None

    def _look_closely(self) -> None:
        step, planned = self._clock.step, self._planned
        if step >= max(self._dense_from, planned.dense_until):
            self._dense_from = step + int(DENSE_STEPS * (planned.period or inspection_gap(step)) / _DENSE_SHARE)
            self._decide(planned._replace(dense_until=self._first_step() + DENSE_STEPS))

    def _plan(self, _: StepKind) -> None:
        meter, step = self._meter, self._clock.step
        wall, processor, (since, wall_before, processor_before) = time.perf_counter(), time.process_time(), self._since
        if since and step < since + 4:
            return
        self._since = step, wall, processor
        if not since:
            return
        seconds = min(wall - wall_before, processor - processor_before)  # Time spent idle pays for nothing.
        self._seconds += seconds
        self._step_seconds += (seconds / (step - since) - self._step_seconds) * (0.3 if self._step_seconds else 1)
        checked, inspected = meter.seconds("checked"), meter.seconds("inspected")
        if inspected is None or (checked is None and not self._clock.ignores_sampling):
            return
        recorded = meter.seconds("recorded") or inspected
        rows, probes = meter.statistics_seconds("recorded"), max(inspected - recorded, 0.0)
        allowed, gap, period = (1 - _DENSE_SHARE) * self._share * self._step_seconds / _UNTIMED, inspection_gap(step), 1
        while period < LONGEST_PERIOD and rows / period + probes / max(period, gap) > allowed:
            period *= 2
        is_starting = self._seconds < START_SECONDS and _UNTIMED * meter.statistics_so_far() < START_ALLOWANCE
        self._decide(self._planned._replace(period=0 if is_starting and period > gap else period))

    def _first_step(self) -> int:
        """The first for which a decision can hold."""
        is_alone = self._job.ranks.size == 1
        return self._clock.step + 1 + (0 if is_alone else math.ceil(_LEAD_SECONDS / (self._step_seconds or 1e-3)) + 1)

    def _decide(self, sampling: Sampling) -> None:
        ranks = self._job.ranks
        if ranks.size == 1:
            self._planned = self._clock.sampling = sampling
        # Where the first rank hosts the store, the others can't ask it safely, and all keep to the inspections.
        elif sampling != self._planned and self._change is None and ranks.rank == 0 and ranks.store_outlives_ranks:
            self._planned, self._change = sampling, (self._first_step(), sampling)

    def _exchange(self) -> None:
        """Off the job's thread."""
        ranks, change = self._job.ranks, self._change
        if (store := ranks.store) is None or not ranks.store_outlives_ranks:
            return
        if ranks.rank == 0 and change is not None and change != self._posted:
            store.set(SAMPLING_KEY, json.dumps(change))
            self._posted = change
        elif ranks.rank and store.check([SAMPLING_KEY]):
            step, sampling = json.loads(store.get(SAMPLING_KEY))
            if (change := (step, Sampling(*sampling))) != self._posted:
                self._posted = self._change = change
