"""Walks the lanes, and decides at which row the runs part."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from traindbg.compare.history import NO_END
from traindbg.compare.lanes import WEIGHT, Compared, Lane
from traindbg.compare.rows import Array, starts_of_runs
from traindbg.compare.tolerance import AMPLIFIED

# An error that is this many times the largest before it has a cause of its own.
_LEAP = 100


@dataclass(frozen=True)
class Spot:
    """A row, among those of its step."""

    lane: Lane
    rows: Compared
    row: int

    @property
    def step(self) -> int:
        return int(self.rows.a.step[self.row])

    @property
    def is_weight(self) -> bool:
        return bool(self.rows.role[self.row] == WEIGHT)

    @property
    def when(self) -> tuple[int, float]:
        """Orders the rows of all ranks. The weights of a step were all made at once."""
        order = self.rows.a.order
        return self.step, -1 if self.is_weight else float(order[self.row] - order.min())


@dataclass
class Scan:
    """The first rows beyond three bounds."""

    inexact: Spot | None = None
    beyond_rounding: Spot | None = None
    beyond_tolerance: Spot | None = None
    is_leap: bool = False  # Whether the last of those is over `_LEAP` times every error before it.
    steps: Array = field(default_factory=lambda: np.empty(0, np.int64))  # Those that were compared.

    @property
    def parting(self) -> Spot | None:
        """Runs that were identical for a whole pass have no noise, so less than the tolerance tells them apart."""
        inexact, slight, gross = self.inexact, self.beyond_rounding, self.beyond_tolerance
        if inexact is None or slight is None or not slight.lane.tolerance.is_default or inexact.step == self.steps[0]:
            return gross
        if slight.when == inexact.when or _moved_most_weights(slight) or (gross is not None and not self.is_leap):
            return earliest([slight, gross])
        return gross


def _moved_most_weights(spot: Spot) -> bool:
    """As a setting does that had no effect on the first update, such as Adam's betas."""
    rows = spot.rows.role == WEIGHT
    return spot.is_weight and bool(np.median(spot.rows.error[rows] / spot.rows.rounding[rows]) > AMPLIFIED)


def earliest(spots: Iterable[Spot | None]) -> Spot | None:
    return min((spot for spot in spots if spot is not None), key=lambda spot: spot.when, default=None)


def scan(lanes: list[Lane]) -> Scan:
    found = Scan()
    for lane in lanes:
        own = scan_lane(lane, 0, NO_END if found.beyond_tolerance is None else found.beyond_tolerance.step + 1)
        lane.close()
        gross = earliest([found.beyond_tolerance, own.beyond_tolerance])
        found = Scan(
            earliest([found.inexact, own.inexact]),
            earliest([found.beyond_rounding, own.beyond_rounding]),
            gross,
            own.is_leap if gross is own.beyond_tolerance else found.is_leap,
            np.union1d(found.steps, own.steps) if len(found.steps) else own.steps,
        )
    return found


def scan_lane(lane: Lane, start: int, stop: int) -> Scan:
    found, steps, largest = Scan(), [np.empty(0, np.int64)], 0.0
    for compared in lane.windows(start, stop):
        steps.append(compared.a.step[starts_of_runs(compared.a.step)])
        if not compared.is_inexact.any():
            continue
        found.inexact = found.inexact or first_beyond(lane, compared, None)
        found.beyond_rounding = found.beyond_rounding or first_beyond(lane, compared, "rounding")
        if (spot := first_beyond(lane, compared, "tolerance")) is not None:
            before = compared.error[compared.a.step < spot.step], spot.rows.error[: spot.row]
            largest = max(largest, *(errors.max(initial=0) for errors in before))
            found.beyond_tolerance, found.is_leap = spot, bool(spot.rows.error[spot.row] > _LEAP * largest)
            break
        largest = max(largest, compared.error.max())
    found.steps = np.concatenate(steps)
    return found


def first_beyond(lane: Lane, compared: Compared, bound: str | None) -> Spot | None:
    """With no bound, the first row that is not the same."""

    def first(rows: Compared) -> int | None:
        beyond = rows.is_inexact if bound is None else rows.error > getattr(rows, bound)
        return int(beyond.argmax()) if beyond.any() else None

    if (row := first(compared)) is None:
        return None
    rows = compared.of_step(int(compared.a.step[row]))
    return Spot(lane, rows, first(rows) or 0)
