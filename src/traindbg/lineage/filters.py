"""Conditions on a run's fields, from text such as `learning_rate<0.1` or from a document. Nothing is evaluated."""

import csv
import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from traindbg.core.errors import TraindbgError
from traindbg.lineage.fields import ALWAYS_NUMBERS, ALWAYS_TEXT, LISTS, TIMES, Row, is_result, resolve

MAX_LENGTH = 100_000
_ORDERINGS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_OPS = ("eq", *_ORDERINGS, "in", "not_in")
_SIGNS = {"<=": "le", ">=": "ge", "==": "in", "!=": "not_in", "<": "lt", ">": "gt", "=": "in"}
_OPERATOR = re.compile(r"<=|>=|==|!=|<|>|=|(?<=\s)(?:not[ _]{1,8})?in(?=[\s(\[])", re.IGNORECASE)
_JOINED = re.compile(r"(?:\s(?:and|or)\s|&&|\|\|)[^<>=]{1,200}[<>=]", re.IGNORECASE)
_WORDS = {"null": None, "none": None, "true": True, "false": False}
_CLOSE = 1e-7  # Some tools keep a rate as float32, and a metric is often computed in it.
_SHOWN_DIGITS = (4, 5, 6)  # The browser's table has four or five, and the terminal's six.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_SHORTEST_COMMIT = 4  # As git abbreviates.


class Filter(NamedTuple):
    field: str
    op: str  # `in`, `not_in`, or an ordering.
    values: tuple[Any, ...]
    is_typed: bool = False  # A person may have copied its values from a table, which shortens them.

    def accepts(self, row: Row) -> bool:
        value: Any = row.get(self.field)
        if self.op in _ORDERINGS:
            limit = self.values[0]
            if not is_number(value) or limit is None:
                return False
            is_at_limit = _equal(value, limit) and self.field not in TIMES
            return (
                self.op in ("le", "ge") if is_at_limit and not math.isnan(value) else _ORDERINGS[self.op](value, limit)
            )
        own = (value or [None]) if self.field in LISTS else [value]
        return any(self._matches(each, wanted) for each in own for wanted in self.values) == (self.op == "in")

    def _matches(self, value: Any, wanted: Any) -> bool:
        if _equal(value, wanted):
            return True
        if self.is_typed and type(value) is float and is_number(wanted):
            return any(float(f"{value:.{digits}g}") == wanted for digits in _SHOWN_DIGITS)
        is_commit = self.is_typed and self.field == "commit" and isinstance(value, str) and isinstance(wanted, str)
        return is_commit and len(wanted) >= _SHORTEST_COMMIT and value.startswith(wanted.lower())


def mentions(row: Row, search: str) -> bool:
    """Whether each word is a part of the run's path, remark, tags or commit."""
    text = "\n".join([row["path"], row["remark"], *row["tags"], row["commit"] or ""]).casefold()
    return all(word in text for word in search.casefold().split())


def parse_filters(text: str, known: Sequence[str]) -> list[Filter]:
    """`FIELD OP VALUE`, or JSON in the form `{field: {op: value}}`."""
    if len(text) > MAX_LENGTH:
        raise TraindbgError(f"A filter has at most {MAX_LENGTH:,} characters.")
    if text.lstrip().startswith("{"):
        try:
            return _document_filters(json.loads(text), known)
        except (ValueError, RecursionError) as error:
            raise TraindbgError(f"The filter {text[:80]!r} is not valid JSON.") from error
    sign = _OPERATOR.search(text)
    if sign is None or not text[: sign.start()].strip() or not (rest := text[sign.end() :].strip()):
        raise TraindbgError(f"The filter {text[:80]!r} is not FIELD OP VALUE, such as 'learning_rate<0.1'.")
    if rest[0] in "<>=" or (rest[0] not in "'\"" and _JOINED.search(rest)):
        raise TraindbgError(f"The filter {text[:80]!r} has more than one operator. Give each condition by itself.")
    field = resolve(text[: sign.start()], known)
    op = _SIGNS.get(sign[0]) or ("in" if sign[0].lower() == "in" else "not_in")
    words = [rest] if sign[0] in _SIGNS else _members(rest)
    values = [value for word in words for value in _meanings(field, word, is_ordered=op in _ORDERINGS)]
    return [_checked(Filter(field, op, tuple(values), is_typed=True))]


def _document_filters(document: Mapping[str, Any], known: Sequence[str]) -> list[Filter]:
    filters = []
    for name, conditions in document.items():
        field = resolve(name, known)
        if not isinstance(conditions, dict):
            raise TraindbgError(f'{field} needs conditions, such as {{"eq": 1}}.')
        for op, value in conditions.items():
            if op not in _OPS:
                raise TraindbgError(f"There is no operator {op[:80]!r}. There are {', '.join(_OPS)}.")
            if op.endswith("in") and not isinstance(value, list):
                raise TraindbgError(f"{op} needs a list, for {field}.")
            values = tuple(value) if op.endswith("in") else (value,)
            filters.append(_checked(Filter(field, "in" if op == "eq" else op, values)))
    return filters


def is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 1000)


def _checked(condition: Filter) -> Filter:
    field, is_ordered = condition.field, condition.op in _ORDERINGS
    if is_ordered and field in ALWAYS_TEXT:
        raise TraindbgError(f"{field} is text, so it takes =, !=, in and not in.")
    for value in condition.values if is_ordered or field in ALWAYS_NUMBERS or is_result(field) else ():
        if value is not None and not is_number(value):
            raise TraindbgError(f"{field} needs a number here, not {str(value)[:80]!r}.")
    return condition


def _members(text: str) -> list[str]:
    inner = text[1:-1] if text[0] + text[-1] in ("[]", "()") else text
    words = next(csv.reader([" ".join(inner.splitlines())], skipinitialspace=True), [])
    return [word.strip() for word in words if word.strip()]


def _meanings(field: str, word: str, *, is_ordered: bool) -> list[Any]:
    """`1` may be a number in one run and text in another."""
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return [word[1:-1]]
    as_text = [] if is_ordered or field in ALWAYS_NUMBERS or is_result(field) else [word]
    if word.lower() in _WORDS:
        return [_WORDS[word.lower()], *as_text]
    for parse in (int, float, json.loads) if field not in ALWAYS_TEXT else ():
        with suppress(ValueError, RecursionError):
            return [parse(word.replace(",", "") if _GROUPED.fullmatch(word) else word), *as_text]
    return [word]


def _equal(value: Any, wanted: Any) -> bool:
    if is_number(value) and is_number(wanted) and float in (type(value), type(wanted)):
        return math.isclose(value, wanted, rel_tol=_CLOSE) or (math.isnan(value) and math.isnan(wanted))
    if isinstance(value, str) and isinstance(wanted, str):
        return value.casefold() == wanted.casefold()
    return type(value) is type(wanted) and value == wanted
