"""The rows of the step in progress."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from traindbg import torch_internals as internals
from traindbg.kernels.table import StatsTable
from traindbg.records import MIN, NAN, NEG_INF, Fact, RowLabel, Rows, Stats, TensorName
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


class _Mark(NamedTuple):
    rows: int
    scalars: int
    facts: int
    calls: dict[TensorName, int]


class Sheet:
    def __init__(self, writer: RunWriter) -> None:
        self.table = StatsTable()
        self.labels: list[RowLabel] = []
        self.scalars: list[tuple[str, Number]] = []
        self.facts: list[Fact] = []
        self.on_row: Callable[[TensorName, int, Tensor], object] | None = None  # Sees each tensor that gets a row.
        self.calls: dict[TensorName, int] = {}
        self.first_non_finite: dict[str, tuple[TensorName, Stats]] = {}  # By role, among rows already handed over.
        self._writer = writer
        self._scaled: list[tuple[int, int, Number]] = []
        self._mark: _Mark | None = None
        self._handed_over_at = time.monotonic()

    def next_call(self, name: TensorName) -> int:
        call = self.calls.get(name, 0)
        self.calls[name] = call + 1
        return call

    def add(self, name: TensorName, call: int, tensor: Tensor) -> bool:
        if not self.table.add(tensor):
            return False
        self.labels.append((name, call, tensor.dtype, () if tensor.is_nested else tensor.shape))
        if self.on_row is not None:
            self.on_row(name, call, tensor)
        return True

    def repeat(self, name: TensorName, call: int, tensor: Tensor, row: int) -> None:
        """Adds a tensor that `row` describes already."""
        self.table.repeat(row)
        self.labels.append((name, call, *self.labels[row][2:]))
        if self.on_row is not None:
            self.on_row(name, call, tensor)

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
        self._mark = _Mark(len(self.labels), len(self.scalars), len(self.facts), dict(self.calls))

    def end_step_at_mark(self, step: int) -> None:
        mark, self._mark = self._mark or _Mark(0, 0, 0, {}), None
        self._send(step, mark, ends_step=True)
        self.labels = [
            (name, call - mark.calls.get(_counted_as(name), 0), dtype, shape)
            for name, call, dtype, shape in self.labels
        ]
        self.calls = {name: count - mark.calls.get(name, 0) for name, count in self.calls.items()}
        self.first_non_finite = {}

    def hand_over(self, step: int, *, ends_step: bool) -> None:
        if ends_step:
            self.calls, self.first_non_finite, self._mark = {}, {}, None
        else:
            self._note_spoilt()
            self._mark = self._mark and _Mark(0, 0, 0, dict(self.calls))
        self._send(step, _Mark(len(self.labels), len(self.scalars), len(self.facts), {}), ends_step=ends_step)

    def unscaled_rows(self, start: int = 0) -> NDArray[np.float64]:
        """The rows from `start` on, as they will be recorded. Waits for the device."""
        for first, stop, scale in self._scaled:
            gradients = [row for row in range(first, stop) if self.labels[row][0].role.endswith("grad")]
            self.table.rows()[gradients, MIN:] /= float(scale) or math.nan
        self._scaled = []
        return self.table.rows(start)

    def is_overdue(self) -> bool:
        if len(self.labels) > PART_ROWS:
            return True
        # After a mark, which step the rows belong to is not known yet.
        return self._mark is None and time.monotonic() - self._handed_over_at > PART_SECONDS

    def _send(self, step: int, end: _Mark, *, ends_step: bool) -> None:
        """Hands over what lies before `end`, and keeps the rest."""
        values = self.unscaled_rows()[: end.rows].copy()
        scalars = [(name, float(value)) for name, value in self.scalars[: end.scalars]]
        self._writer.add_rows(Rows(step, self.labels[: end.rows], values, scalars, ends_step, self.facts[: end.facts]))
        if end.rows < len(self.labels):
            self.table.drop_first(end.rows)
        else:
            self.table.truncate(0)
        self.labels, self.scalars, self.facts = (
            self.labels[end.rows :],
            self.scalars[end.scalars :],
            self.facts[end.facts :],
        )
        self._handed_over_at = time.monotonic()


def _counted_as(name: TensorName) -> TensorName:
    """All outputs of a call, and their gradients, have the number of that call."""
    if name.role in ("output", "output_grad"):
        return TensorName(name.model, f"{name.module}:output", name.module, "output")
    return name
