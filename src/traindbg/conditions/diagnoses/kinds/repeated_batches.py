"""The diagnosis `repeated_batches`."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import NO_PROGRESS, Diagnosis
from traindbg.conditions.diagnoses.evidence import TrainedBatch
from traindbg.conditions.diagnoses.step import Step


@dataclass
class _Batches:
    sizes: dict[float | None, int] = field(default_factory=dict)  # Of each distinct one.
    since: int | None = None  # The first step that brought nothing new.


class RepeatedBatches(Diagnosis):
    """The same batches come again and again, though there is more data.

    Proves: No new batch comes, by indices or by values, while at most a third of the data has been used. Or a loader's
    workers deliver the same batches. Or ranks of one DDP or FSDP2 group have the same model inputs in the 8 recorded
    steps after the first; if their outputs differ, as under sequence parallelism or unlike dropout, that is a remark.

    Can miss: Repeats that begin and end between two looks, which take the first 128 of every 4,096 steps. Data with no
    loader or table behind it.
    """

    kind = "repeated_batches"
    parameters: ClassVar = {"steps": 20}
    explains = ("overfitting", *NO_PROGRESS)
    needs = (TrainedBatch,)
    wakes_for = (TrainedBatch,)
    not_applicable = "No batch was seen to come from a loader or a table."

    def start(self) -> None:
        self._latest = 0
        self._seen = {"indices": _Batches(), "values": _Batches()}
        self._deliveries: deque[tuple[int, int, float | None]] = deque(maxlen=int(self.settings["steps"]))

    def observe(self, step: Step) -> None:
        if not step.has(TrainedBatch):
            return
        if step.number - self._latest > self.settings["steps"]:  # Another burst of evidence.
            self.start()
        self._latest = step.number
        self.has_evidence(step)
        for name, seen in self._seen.items():
            if batches := [fact for fact in step.evidence(TrainedBatch) if fact.name == name]:
                self._look_for_repeats(step.number, seen, batches)
                if name == "values":
                    self._look_for_twin_workers(step.number, batches)

    def _look_for_repeats(self, step: int, seen: _Batches, batches: list[TrainedBatch]) -> None:
        known = len(seen.sizes)
        for fact in batches:
            seen.sizes[fact.value] = fact.size
        if len(seen.sizes) > known:
            seen.since = None
            return
        seen.since = step if seen.since is None else seen.since
        used, available = sum(seen.sizes.values()), fact.available or 0
        if step - seen.since >= max(self.settings["steps"], 2 * known) and 3 * used <= available:
            same = "The same batch comes" if known == 1 else f"The same {known} batches come"
            self.report(
                seen.since,
                f"{same} again and again: {used:,} of {available:,} samples.",
                "Make the loader's iterator once for each epoch, seed once before the loop, and check that the "
                "loop trains on the batch it has just drawn.",
                phase="input",
                source=fact.source,
            )

    def _look_for_twin_workers(self, step: int, batches: list[TrainedBatch]) -> None:
        for fact in batches:
            if fact.workers > 1 and all(delivery != fact.call for _, delivery, _ in self._deliveries):
                self._deliveries.append((step, fact.call, fact.value))
        contents = [content for _, _, content in self._deliveries]
        twins = sum(earlier == later for earlier, later in pairwise(contents))
        if len(contents) == self._deliveries.maxlen and len(set(contents)) > 1 and twins >= 0.4 * len(contents):
            self.report(
                self._deliveries[0][0],
                "The loader's workers all deliver the same batches.",
                "Split an `IterableDataset` by `get_worker_info().id`, and seed each worker's generator apart.",
                phase="input",
                source=fact.source,
            )
