"""Numbers, lists and paths, worded for people."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path


def number(value: float) -> str:
    return f"{value:.0f}" if 999.5 <= abs(value) < 1e5 else f"{value + 0.0:.3g}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def ranks(numbers: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-6, 9"."""
    distinct = sorted(set(numbers))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(distinct), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' if len(distinct) > 1 else ''} {listed(spans, 8)}"


def short_path(path: Path | str) -> str:
    """Relative to the working directory, if it is inside."""
    with suppress(OSError, ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return str(path)
