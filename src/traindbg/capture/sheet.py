"""The rows of the step in progress."""

from __future__ import annotations

import math
import time

import numpy as np
from torch import Tensor

from traindbg import torch_internals as internals
from traindbg.kernels.table import StatsTable
from traindbg.records import MIN, NAN, NEG_INF, RowLabel, Rows, Stats, TensorName
from traindbg.store.writer import RunWriter

# A long step is handed over in parts, so that the run folder keeps up and memory stays flat.
PART_SECONDS = 0.5
PART_ROWS = 20_000

Number = float | Tensor


def number_from(tensor: Tensor) -> Number | None:
    """A scalar's value as of now, without waiting for its device. None if it has no plain value."""
    tensor = internals.local_shard(tensor)
    if type(tensor) is not Tensor or not tensor.is_floating_point() or tensor.is_meta or internals.is_wrapped(tensor):
        return None
    with internals.hidden():
        return float(tensor.item()) if tensor.is_cpu else tensor.detach().clone()


class Sheet:
    def __init__(self, writer: RunWriter) -> None:
        self.table = StatsTable()
        self.labels: list[RowLabel] = []
        self.scalars: list[tuple[str, Number]] = []
        self.calls: dict[TensorName, int] = {}
        self.first_non_finite: dict[str, tuple[TensorName, Stats]] = {}  # By role, among rows already handed over.
        self._writer = writer
        self._scaled: list[tuple[int, int, Number]] = []
        self._mark: tuple[int, int, dict[TensorName, int]] | None = None
        self._handed_over_at = time.monotonic()

    def next_call(self, name: TensorName) -> int:
        call = self.calls.get(name, 0)
        self.calls[name] = call + 1
        return call

    def add(self, name: TensorName, call: int, tensor: Tensor) -> bool:
        if not self.table.add(tensor):
            return False
        self.labels.append((name, call, tensor.dtype, () if tensor.is_nested else tensor.shape))
        return True

    def repeat(self, name: TensorName, call: int, row: int) -> None:
        self.table.repeat(row)
        self.labels.append((name, call, *self.labels[row][2:]))

    def unscale(self, start: int, scale: Number) -> None:
        """Notes that the gradients among the rows from `start` on carry a loss scale."""
        self._scaled.append((start, len(self.labels), scale))

    def non_finite_rows(self, start: int = 0) -> list[tuple[int, Stats]]:
        if not self.table.any_non_finite(start):
            return []
        rows = self.table.rows(start)
        found = np.flatnonzero(rows[:, NAN : NEG_INF + 1].any(axis=1))
        return [(start + int(index), Stats._make(rows[index].tolist())) for index in found]

    def first_spoilt(self, role: str) -> tuple[TensorName, Stats] | None:
        """The step's first tensor of this role with a NaN or +Inf; -Inf alone is mostly a mask."""
        self._note_spoilt()
        return self.first_non_finite.get(role)

    def _note_spoilt(self) -> None:
        for index, stats in self.non_finite_rows():
            if stats.nan or stats.pos_inf:
                self.first_non_finite.setdefault(self.labels[index][0].role, (self.labels[index][0], stats))

    def mark(self) -> None:
        """The step may turn out to have ended here."""
        self._mark = (len(self.labels), len(self.scalars), dict(self.calls))

    def end_step_at_mark(self, step: int) -> None:
        rows, scalars, calls = self._mark or (0, 0, {})
        self._apply_scales()
        values = self.table.rows()
        self._send(step, self.labels[:rows], values[:rows].copy(), self.scalars[:scalars], ends_step=True)
        self.table.drop_first(rows)
        self.labels = [
            (name, call - calls.get(_counted_as(name), 0), *rest) for name, call, *rest in self.labels[rows:]
        ]  # type: ignore[misc]
        self.scalars = self.scalars[scalars:]
        self.calls = {name: count - calls.get(name, 0) for name, count in self.calls.items()}
        self._mark = None
        self.first_non_finite = {}

    def hand_over(self, step: int, *, ends_step: bool) -> None:
        self._apply_scales()
        if ends_step:
            self.calls, self.first_non_finite = {}, {}
        else:
            self._note_spoilt()
        labels, scalars = self.labels, self.scalars
        self.labels, self.scalars = [], []
        self._mark = None if ends_step or self._mark is None else (0, 0, dict(self.calls))
        self._send(step, labels, self.table.take()[: len(labels)], scalars, ends_step=ends_step)

    def is_overdue(self) -> bool:
        if len(self.labels) > PART_ROWS:
            return True
        # After a mark, which step the rows belong to is not known yet.
        return self._mark is None and time.monotonic() - self._handed_over_at > PART_SECONDS

    def _apply_scales(self) -> None:
        for start, stop, scale in self._scaled:
            gradients = [row for row in range(start, stop) if self.labels[row][0].role.endswith("grad")]
            self.table.rows()[gradients, MIN:] /= float(scale) or math.nan
        self._scaled = []

    def _send(
        self,
        step: int,
        labels: list[RowLabel],
        values: np.ndarray,
        scalars: list[tuple[str, Number]],
        *,
        ends_step: bool,
    ) -> None:
        self._writer.add_rows(Rows(step, labels, values, [(name, float(value)) for name, value in scalars], ends_step))
        self._handed_over_at = time.monotonic()


def _counted_as(name: TensorName) -> TensorName:
    """All outputs of a call, and their gradients, have the number of that call."""
    if name.role in ("output", "output_grad"):
        return TensorName(name.model, f"{name.module}:output", name.module, "output")
    return name
