"""Judges watches over a live job's rows, and keeps their findings up to date."""

from __future__ import annotations

import difflib  # noqa: F401  Near names need it on the writer's thread, which must import nothing.
from collections.abc import Callable, Sequence

from traindbg.conditions.formulas import Error, OwnConditionError
from traindbg.conditions.judging import Judge
from traindbg.conditions.selection import Activations, unmatched
from traindbg.conditions.tally import Tally
from traindbg.conditions.watches import Watch
from traindbg.records import Finding, Gap, Rows, Severity
from traindbg.store.blocks import LiveBlocks, Tensors
from traindbg.store.writer import RunWriter

# By this step most tensors have been seen. A later one may still match, so until the end it is only a remark.
DOUBT_AT_STEP = 10


class Watcher:
    def __init__(
        self,
        watches: Sequence[Watch],
        writer: RunWriter,
        alert: Callable[[Finding], None],
        *,
        announces_hits: bool = True,
    ) -> None:
        self._watches, self._writer, self._alert = watches, writer, alert
        self._announces_hits = announces_hits
        self._tensors, self._activations = Tensors(), Activations()
        self._blocks = LiveBlocks(self._tensors)
        self._tallies = {Judge(each, self._tensors, self._activations): Tally(each, self._tensors) for each in watches}
        self._turned_off: set[Judge] = set()
        self._doubts: dict[str, Finding] = {}
        self._doubted_with: int | None = None  # How many tensors were known then.
        self.first_hit: Finding | None = None

    def feed(self, rows: list[Rows]) -> None:
        for each in rows:
            if each.facts:
                self._activations.learn(each.facts)
        block = self._blocks.block(rows)
        for judge, tally in self._tallies.items():
            if judge in self._turned_off:
                continue
            try:
                hits, coverage = judge.judge(block)
            except OwnConditionError as error:
                self._turned_off.add(judge)
                self._writer.add_gap(Gap(f"the watch `{judge.watch.name}`", rows[0].step, f"Turned off after {error}"))
                continue
            is_news = hits is not None and tally.finding is None
            tally.add(hits, coverage)
            if hits is not None and (finding := tally.finding) is not None:
                self.first_hit = self.first_hit or finding
                self._writer.add_finding(finding)
                if is_news and self._announces_hits:
                    self._alert(finding)
        is_due = self._doubted_with is None or (self._doubts and self._doubted_with != len(self._tensors.names))
        if is_due and rows[-1].step >= DOUBT_AT_STEP:
            self._tell_of_unmatched("info")

    def restart(self) -> None:
        self._doubted_with = None
        for tally in self._tallies.values():
            tally.fold_into_step_zero()
            if (finding := tally.finding) is not None:
                self._writer.add_finding(finding)

    def finish(self) -> None:
        self._tell_of_unmatched("warning")
        for tally in self._tallies.values():
            name = tally.watch.name
            for reason, step, sentence in tally.unjudged_sentences():
                if reason == Error.NO_VALUE:
                    self._writer.add_gap(Gap(f"the watch `{name}`", step, f"It {sentence}"))
                elif reason != Error.NO_PREV_TENSOR:  # Every weight has a first step.
                    message = f"The watch `{name}` {sentence}"
                    self._writer.add_finding(
                        Finding(f"unjudged:{name}:{reason:d}", "watch_skipped", "info", step, message)
                    )

    def _tell_of_unmatched(self, severity: Severity) -> None:
        earlier, self._doubts = self._doubts, {}
        self._doubted_with = len(self._tensors.names)
        for text, reasons in unmatched(self._watches, self._tensors.names.values(), self._activations).items():
            message = f"In the watch `{text}`{', so far' * (severity == 'info')}: {reasons}"
            finding = Finding(f"unmatched:{text}", "watch_unmatched", severity, 0, message)
            self._doubts[finding.key] = finding
            self._writer.add_finding(finding)
            if severity == "info" and finding.key not in earlier:
                self._alert(finding)
        for key in earlier.keys() - self._doubts.keys():
            self._writer.withdraw_finding(key)
