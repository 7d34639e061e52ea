"""Measures weights and their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from traindbg.capture.models import Model, Weight
from traindbg.capture.sheet import Sheet
from traindbg.records import COUNT, RMS, Stats

Named = tuple[Weight, Tensor]
_CLEAN = (0.0, 0.0, 0.0)


class Spoilt(NamedTuple):
    """A parameter whose value or gradient is non-finite."""

    weight: Weight
    tensor: Tensor
    stats: Stats


def weights_of(model: Model) -> list[Named]:
    return [(weight, tensor) for weight in model.weights if (tensor := weight.tensor) is not None]


def record_weights(sheet: Sheet, named: Iterable[Named]) -> list[Spoilt]:
    """Adds a row for each weight that has none in this step. Returns those that got worse since last measured."""
    start, calls = len(sheet.labels), sheet.calls
    measured = []
    for weight, tensor in named:
        if not calls.get(weight.name) and sheet.add(weight.name, 0, tensor):
            calls[weight.name] = 1
            measured.append((weight, tensor))
    return _worsened(sheet, start, measured)


def check_weights(sheet: Sheet, named: Iterable[Named]) -> list[Spoilt]:
    """Like `record_weights`, for all of them, and leaving no rows."""
    start, add = len(sheet.labels), sheet.table.add
    try:
        return _worsened(sheet, start, [pair for pair in named if add(pair[1])])
    finally:
        sheet.table.truncate(start)


def _worsened(sheet: Sheet, start: int, measured: list[Named]) -> list[Spoilt]:
    """A weight may hold -Inf on purpose, as a CRF's transitions do, so only a change is a fault."""
    spoilt = dict(sheet.non_finite_rows(start))
    worse = []
    for row, (weight, tensor) in enumerate(measured, start):
        if row not in spoilt:
            weight.non_finite = _CLEAN
            continue
        stats, before = spoilt[row], weight.non_finite
        weight.non_finite = (stats.nan, stats.pos_inf, stats.neg_inf)
        if before is not None and any(map(float.__gt__, weight.non_finite, before)):
            worse.append(Spoilt(weight, tensor, stats))
    return worse


def record_gradients(
    sheet: Sheet, gradients: Iterable[tuple[Weight, Tensor, Tensor | None]]
) -> tuple[list[Spoilt], float]:
    """Adds a row for each gradient. Returns the non-finite ones, and the norm of all."""
    start = len(sheet.labels)
    measured = [
        (weight, tensor)
        for weight, tensor, gradient in gradients
        if gradient is not None and sheet.add(weight.gradient, sheet.next_call(weight.gradient), gradient)
    ]
    spoilt = [Spoilt(*measured[row - start], stats) for row, stats in sheet.non_finite_rows(start)]
    if spoilt:
        return spoilt, math.nan if any(each.stats.nan for each in spoilt) else math.inf
    rows = sheet.table.rows(start)
    return [], math.hypot(*(rms * math.sqrt(size) for size, rms in rows[:, COUNT : RMS + 1 : RMS].tolist() if size))
