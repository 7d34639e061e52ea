"""What some conditions need beyond a row's statistics. Capture takes each only for a watch, and records it as facts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from traindbg.conditions.catalogue import RANGE_BOUNDS
from traindbg.conditions.watches import Watch
from traindbg.store import fact_keys

# Keys of facts. One about a weight that has no earlier value has no value either.
ABS_MEAN_CHANGE = "abs_mean_change"
PREVIOUS_ABS_MEAN = "previous_abs_mean"
OPERATOR_OVERFLOW = fact_keys.OPERATOR_OVERFLOW


@dataclass(frozen=True)
class RangeShare:
    """The percentage of a tensor's elements that lie in a closed range."""

    start: float
    end: float

    @classmethod
    def of(cls, watch: Watch) -> RangeShare:
        return cls(*(float(watch.values[bound]) + 0.0 for bound in RANGE_BOUNDS))

    @property
    def key(self) -> str:
        return f"range_percentage[{self.start!r},{self.end!r}]"


@dataclass(frozen=True)
class MeanChange:
    """The two means of a weight's update ratio, kept apart so that `check` can choose its own epsilon."""


@dataclass(frozen=True)
class RelativeChange:
    """The least rtol that would, with this atol, make a weight count as unchanged."""

    atol: float

    @classmethod
    def of(cls, watch: Watch) -> RelativeChange:
        return cls(watch.values["atol"] + 0.0)

    @property
    def key(self) -> str:
        return f"relative_change[{self.atol!r}]"


Measurement = RangeShare | MeanChange | RelativeChange


def measurement_for(watch: Watch) -> Measurement | None:
    statistics = {check.statistic for check in watch.checks}
    if "range_percentage" in statistics:
        return RangeShare.of(watch)
    if "relative_change" in statistics:
        return RelativeChange.of(watch)
    return MeanChange() if "abs_mean_update_ratio" in statistics else None


def needs_of(watches: Iterable[Watch]) -> list[tuple[Watch, Measurement]]:
    return [(watch, needed) for watch in watches if (needed := measurement_for(watch)) is not None]
