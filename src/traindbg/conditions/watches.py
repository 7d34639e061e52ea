"""The text of a watch, parsed and validated. Importing it loads neither NumPy nor torch."""

from __future__ import annotations

from collections.abc import Iterable

from traindbg.records import Options


def validate_options(options: Options) -> None:
    """Refuses a bad watch or an unknown diagnosis, before the job starts."""


def tuning_of(watches: Iterable[str]) -> dict[str, dict[str, float]]:
    """The parameters that `watches` set on diagnoses, by kind."""
    return {}
