"""Filters, sorts and pages a listing."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from traindbg.core.errors import TraindbgError
from traindbg.lineage.entries import Entry, by_trial
from traindbg.lineage.fields import Row, custom_fields, fields_of, resolve, row_of
from traindbg.lineage.filters import is_number, mentions, parse_filters

MAX_LIMIT, MAX_OFFSET = 100, 100_000
DEFAULT_LIMIT = 10  # When there is an offset.


@dataclass(frozen=True)
class Selection:
    entries: list[Entry]  # The runs of the page, each with only those of its trials that are on it.
    rows: list[Row]  # One for each of those trials, and for each run that has none.
    count: int  # Of rows, before paging.
    all_rows: list[Row]  # Chosen or not.
    known: list[str]  # Their fields.
    customized: dict[str, dict[str, Any]]
    named: list[str]  # The fields that were filtered or sorted by.

    def document(self) -> dict[str, Any]:
        return {"runs": self.entries, "count": self.count, "customized": self.customized}


class _Choice(NamedTuple):
    run: Entry
    trial: Entry | None


def select(
    entries: Sequence[Entry],
    where: Sequence[str] = (),
    sort: Sequence[str] = (),
    limit: int | None = None,
    offset: int | None = None,
    *,
    search: str = "",
) -> Selection:
    """All of `where` must hold. A key of `sort` descends if it starts with `-`. `offset` counts pages.

    Runs whose key is null or NaN come last in either direction.
    """
    if limit is not None and not 1 <= limit <= MAX_LIMIT:
        raise TraindbgError(f"The limit must be from 1 to {MAX_LIMIT}, not {limit}.")
    if offset is not None and not 0 <= offset <= MAX_OFFSET:
        raise TraindbgError(f"The offset is a page's number, from 0 to {MAX_OFFSET:,}, not {offset}.")
    pairs = [
        (_Choice(entry, trial), row_of(each))
        for entry in entries
        for trial, each in zip(entry["trials"] or [None], by_trial(entry), strict=True)
    ]
    rows = [row for _, row in pairs]
    known = fields_of(rows)
    filters = [each for given in where for each in parse_filters(given, known)]
    keys = [key.strip() for given in sort for key in given.split(",")]
    order = [(resolve(key.removeprefix("-").removeprefix("+"), known), key.startswith("-")) for key in keys]
    chosen = [pair for pair in pairs if all(each.accepts(pair[1]) for each in filters)]
    chosen = [pair for pair in chosen if mentions(pair[1], search)] if search else chosen
    for field, descends in reversed(order):
        chosen.sort(key=partial(_sort_key, field), reverse=descends)
        chosen.sort(key=partial(_is_missing, field))
    count = len(chosen)
    if limit is not None or offset is not None:
        size = limit or DEFAULT_LIMIT
        chosen = chosen[(offset or 0) * size :][:size]
    named = [each.field for each in filters] + [field for field, _ in order]
    page: dict[str, Entry] = {}
    for (entry, trial), _ in chosen:
        page.setdefault(entry["path"], entry | {"trials": []})["trials"] += [trial] if trial else []
    return Selection(list(page.values()), [row for _, row in chosen], count, rows, known, custom_fields(rows), named)


def _sort_key(field: str, pair: tuple[_Choice, Row]) -> tuple[str, Any]:
    """Types go by their names. NaN is one of its own, as it compares with no number."""
    value = pair[1].get(field)
    if value is None or value == []:
        return "", 0
    if is_number(value):
        return ("float", value) if value == value else ("float nan", 0)
    return type(value).__name__, _naturally(value if isinstance(value, str) else json.dumps(value))


def _is_missing(field: str, pair: tuple[_Choice, Row]) -> tuple[bool, bool]:
    value = pair[1].get(field)
    return value is None or value in ([], ""), value != value


def _naturally(text: str) -> list[str | float]:
    """So that run-2 comes before run-10, and lr-0.05 before lr-0.1."""
    return [
        float(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"([0-9]+(?:\.[0-9]+)?)", text))
    ]
