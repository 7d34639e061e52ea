"""Judges watches over a live job's rows, and keeps their findings up to date."""

import difflib  # noqa: F401  Near names need it on the writer's thread, which must import nothing.
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from traindbg.conditions.formulas import Error, OwnConditionError
from traindbg.conditions.judging import Hits, Judge
from traindbg.conditions.selection import Activations, unmatched
from traindbg.conditions.tally import Tally
from traindbg.conditions.watches import Watch
from traindbg.core.records import Check, Fact, Finding, FindingSink, Gap, Rows, Severity
from traindbg.store.blocks import LiveBlocks, Tensors

# By this step most tensors have been seen. A later one may still match, so until the end it is only a remark.
DOUBT_AT_STEP = 10


OnHits = Callable[[Watch, Hits, Tensors], object]


@dataclass
class _ActiveWatch:
    judge: Judge
    tally: Tally
    since: int
    until: float = math.inf  # The first step that is no longer judged.


class Watcher:
    """One thread feeds it, and another may add and remove watches."""

    def __init__(
        self,
        watches: Sequence[Watch],
        incidents: FindingSink,
        *,
        announces_hits: bool = True,
        on_hits: OnHits | None = None,
    ) -> None:
        self._incidents, self._on_hits = incidents, on_hits
        self._announces_hits = announces_hits
        self._tensors, self._activations = Tensors(), Activations()
        self._blocks = LiveBlocks(self._tensors)
        self._active: list[_ActiveWatch] = []  # Replaced, and never changed in place.
        self._step = 0  # The latest that was fed.
        self._doubts: dict[str, Finding] = {}
        self._doubted_with: tuple[int, list[Watch]] | None = None  # How many tensors were known, and the watches.
        self.first_hit: Finding | None = None
        self.add(watches, 0)

    def add(self, watches: Iterable[Watch], since: int, facts: Iterable[Fact] = ()) -> None:
        """`facts` are those about modules that were recorded before."""
        self._activations.learn(facts)
        tensors = self._tensors
        added = [_ActiveWatch(Judge(each, tensors, self._activations), Tally(each, tensors), since) for each in watches]
        self._active = [active for active in self._active if active.until > self._step] + added
        if added:
            self._incidents.set_check(Check("watchpoint", "not_run", "A watch was set, and has judged no tensor."))

    def remove(self, watches: Collection[Watch], until: int) -> None:
        """Their findings stay."""
        for active in self._active:
            if active.judge.watch in watches:
                active.until = until

    def feed(self, rows: list[Rows]) -> None:
        first, self._step = rows[0].step, rows[-1].step
        in_force = [active for active in self._active if active.until > first]
        if not in_force:
            return
        for each in rows:
            if each.facts:
                self._activations.learn(each.facts)
        block = self._blocks.block(rows)
        for active in in_force:
            judge, tally = active.judge, active.tally
            covers_all = active.since <= first and self._step < active.until
            if not (own := rows if covers_all else [each for each in rows if active.since <= each.step < active.until]):
                continue
            try:
                hits, coverage = judge.judge(block if covers_all else self._blocks.block(own))
            except OwnConditionError as error:
                active.until = 0
                self._incidents.add_gap(Gap.turned_off(f"the watch `{judge.watch.name}`", rows[0].step, str(error)))
                continue
            is_news = hits is not None and tally.finding is None
            tally.add(hits, coverage)
            if coverage.rows > sum(each.rows for each in coverage.unjudged.values()):
                self._incidents.set_check(Check("watchpoint", "passed"))
            if hits is not None and (finding := tally.finding) is not None:
                self.first_hit = self.first_hit or finding
                self._incidents.record(finding)
                if is_news and self._announces_hits:
                    self._incidents.announce(finding)
                if self._on_hits is not None:
                    self._on_hits(judge.watch, hits, self._tensors)
        tried = self._tried(DOUBT_AT_STEP)
        known, doubted = self._doubted_with or (0, [])
        if tried != doubted or (self._doubts and known != len(self._tensors.names)):
            self._tell_of_unmatched("info", tried)

    def restart(self) -> None:
        self._doubted_with, self._step = None, 0
        for active in self._active:
            tally, active.since, active.until = active.tally, 0, active.until if active.until == math.inf else 0
            tally.fold_into_step_zero()
            if (finding := tally.finding) is not None:
                self._incidents.record(finding)

    def finish(self) -> None:
        from_the_start = [
            active.judge.watch for active in self._active if not active.since and active.until == math.inf
        ]
        self._tell_of_unmatched("warning", list(dict.fromkeys(from_the_start + self._tried(2))))
        for tally in (active.tally for active in self._active):
            name = tally.watch.name
            for reason, step, sentence in tally.unjudged_sentences():
                if reason == Error.NO_VALUE:
                    self._incidents.add_gap(Gap(f"the watch `{name}`", step, f"It {sentence}"))
                elif reason != Error.NO_PREV_TENSOR:  # Every weight has a first step.
                    message = f"The watch `{name}` {sentence}"
                    self._incidents.record(
                        Finding(f"unjudged:{name}:{reason:d}", "watch_skipped", "info", step, message)
                    )

    def _tried(self, steps: int) -> list[Watch]:
        """The watches that are in force, and have been for that long."""
        return [
            each.judge.watch for each in self._active if each.until == math.inf and self._step >= each.since + steps
        ]

    def _tell_of_unmatched(self, severity: Severity, watches: list[Watch]) -> None:
        earlier, self._doubts = self._doubts, {}
        self._doubted_with = len(self._tensors.names), watches
        for text, reasons in unmatched(watches, self._tensors.names.values(), self._activations).items():
            message = f"In the watch `{text}`{', so far' * (severity == 'info')}: {reasons}"
            finding = Finding(f"unmatched:{text}", "watch_unmatched", severity, 0, message)
            self._doubts[finding.key] = finding
            self._incidents.record(finding)
            if severity == "info" and finding.key not in earlier:
                self._incidents.announce(finding)
        for key in earlier.keys() - self._doubts.keys():
            self._incidents.withdraw(key)
