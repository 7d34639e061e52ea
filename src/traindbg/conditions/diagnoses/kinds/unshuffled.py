"""The diagnosis `unshuffled`."""

from collections import deque
from itertools import pairwise
from typing import ClassVar, NamedTuple

from traindbg.conditions.diagnoses.data_evidence import BatchTargets
from traindbg.conditions.diagnoses.diagnosis import NO_PROGRESS, Diagnosis
from traindbg.conditions.diagnoses.evidence import OptimizerStarted
from traindbg.conditions.diagnoses.step import RIVAL_LOSSES, Step

_SMALLEST_BATCH = 4
_FIRST_LOOKS = 8
_FEWEST_IN_ORDER = 4  # Of the pairs of batches that follow each other.


class _Look(NamedTuple):
    step: int
    low: float
    high: float


class Unshuffled(Diagnosis):
    """Training batches come sorted by their target.

    Proves: Each batch's targets are in order, each batch takes up where the last left off, and two batches share no
    value.

    Can miss: Batches of under 4 samples. Sorting by an input, or one that begins after a trial's first steps.
    """

    kind = "unshuffled"
    parameters: ClassVar = {"steps": 20}
    explains = ("loss_spike", "diverged", "overfitting", *NO_PROGRESS)
    needs = wakes_for = (BatchTargets,)
    not_applicable = "No loss was seen with one target for each sample."
    looks_inside = True

    def start(self) -> None:
        self._first: list[_Look] = []  # Of the present run of sorted batches, like the next two.
        self._lowest: _Look | None = None
        self._highest: _Look | None = None
        self._sorted: deque[bool] = deque(maxlen=_FIRST_LOOKS)

    def observe(self, step: Step) -> None:
        if step.has(OptimizerStarted):
            self.start()
        facts = [fact for fact in step.evidence(BatchTargets) if (fact.value or 0) >= _SMALLEST_BATCH]
        if self.history.has_rival_losses:
            self.cannot_judge(RIVAL_LOSSES, "not_applicable")
        elif facts:
            self.has_evidence(step)
            self._follow(step, facts)
        elif step.has(BatchTargets):
            self.cannot_judge(f"Batches of under {_SMALLEST_BATCH} samples are often sorted by chance.")

    def _follow(self, step: Step, facts: list[BatchTargets]) -> None:
        self._sorted.append(all(fact.is_sorted for fact in facts))
        if not self._sorted[-1]:
            if self._sorted.count(False) > 2 or not self._first:  # One batch may span two groups, or two epochs.
                self.start()
            return
        look = _Look(step.number, min(fact.low for fact in facts), max(fact.high for fact in facts))
        self._first = [*self._first, look][:_FIRST_LOOKS]
        self._lowest = low = min(self._lowest or look, look, key=lambda each: each.high)
        self._highest = high = max(self._highest or look, look, key=lambda each: each.low)
        # With a rare class most batches hold only the common one, but none holds only the rare one.
        if low.high >= high.low or len(self._first) < _FIRST_LOOKS:
            return
        if step.number - self._first[0].step >= self.settings["steps"] and self._goes_one_way():
            self.report(
                self._first[0].step,
                f"Training batches come sorted by their target: step {low.step} has {_span(low)}, "
                f"and step {high.step} has {_span(high)}.",
                "Shuffle the samples in each epoch, as `DataLoader(shuffle=True)` does.",
                phase="input",
                model=facts[0].model,
                source=facts[0].source,
            )

    def _goes_one_way(self) -> bool:
        """Whether each batch takes up where the one before left off, but for the start of an epoch."""
        pairs = [(one, other) for one, other in pairwise(self._first) if other.step == one.step + 1]
        rising, falling = sum(b.low >= a.high for a, b in pairs), sum(b.high <= a.low for a, b in pairs)
        return max(rising, falling) >= max(len(pairs) - 2, _FEWEST_IN_ORDER)


def _span(look: _Look) -> str:
    return f"only {look.low:.4g}" if look.low == look.high else f"{look.low:.4g} to {look.high:.4g}"
