"""Puts the user's watches to work: those that halt before each update, and the rest on the writer's thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.amp import GradScaler

from traindbg import torch_internals as internals
from traindbg.capture.context import Context
from traindbg.capture.judge import Judge
from traindbg.capture.watch_measurements import Measurer
from traindbg.conditions.watcher import Watcher
from traindbg.conditions.watches import Watch, parse_watches
from traindbg.errors import TraindbgError
from traindbg.patching import patch
from traindbg.records import Gap, Rows
from traindbg.report.terminal import print_alert

WATCHES = "the watches"
HALTING_WATCHES = "the watches that halt"
MEASUREMENTS = "the measurements for watches"


class Watches:
    def __init__(self, context: Context, judge: Judge) -> None:
        self._context, self._judge = context, judge

    def install(self, cleanup: ExitStack) -> None:
        context, watches = self._context, self._usable_watches()
        if warning := [watch for watch in watches if watch.action == "warn"]:
            context.writer.listen(Watcher(warning, context.writer, print_alert), WATCHES)
        if halting := [watch for watch in watches if watch.action == "halt"]:
            gate = _Gate(context, self._judge, halting)
            context.writer.listen(gate, HALTING_WATCHES, at_once=True)
            context.clock.on_before_update.append(context.scope.guarded(HALTING_WATCHES, gate.before_update))
        if (measurer := Measurer(context, watches)).is_needed:
            context.sheet.on_row.add(context.scope.guarded(MEASUREMENTS, measurer.on_row))
            patch(cleanup, GradScaler, "scale", lambda original: _noting_scale(original, measurer))

    def _usable_watches(self) -> list[Watch]:
        watches: dict[tuple[str, str], Watch] = {}
        for text in self._context.options.watches:
            try:
                watches |= {(watch.text, watch.name): watch for watch in parse_watches([text])}
            except TraindbgError as error:  # They were valid at launch, but this process may lack a user's condition.
                self._context.writer.add_gap(Gap(f"the watch `{text}`", 0, str(error)))
        return [watch for watch in watches.values() if watch.condition.is_available("CPU")]


class _Gate:
    """Sees each row once: as it is handed over, or earlier if an update comes first."""

    def __init__(self, context: Context, judge: Judge, watches: list[Watch]) -> None:
        self._context, self._judge = context, judge
        self._watcher = Watcher(watches, context.writer, print_alert, announces_hits=False)
        self._seen = 0  # Of the rows that are still on the sheet.

    def before_update(self) -> None:
        context, sheet = self._context, self._context.sheet
        self._judge.verdicts.refuse_if_halted()
        start, self._seen = self._seen, len(sheet.labels)
        labels, values = sheet.labels[start:], sheet.unscaled_rows(start)
        self._watcher.feed([Rows(context.clock.step, labels, values, [], False, sheet.facts)])
        if (hit := self._watcher.first_hit) is not None:
            note = f"The job was halted before it changed the weights in step {context.clock.step}."
            self._judge.verdicts.halt(replace(hit, severity="error", notes=[*hit.notes, note]), self._judge.batch())

    def feed(self, rows: list[Rows]) -> None:
        for each in rows:
            start, self._seen = self._seen, max(self._seen - len(each.labels), 0)
            if start < len(each.labels) and not self._judge.verdicts.halted:
                self._watcher.feed([replace(each, labels=each.labels[start:], values=each.values[start:])])

    def restart(self) -> None:
        self._watcher.restart()

    def finish(self) -> None:
        self._watcher.finish()


def _noting_scale(original: Callable[..., Any], measurer: Measurer) -> Callable[..., Any]:
    """A range's share in a scaled gradient would be wrong, and can't be corrected afterwards."""

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        measurer.gradients_are_scaled |= scaler.is_enabled()
        return original(scaler, outputs)

    return internals.never_compiled(scale, nor_its_callees=False)
