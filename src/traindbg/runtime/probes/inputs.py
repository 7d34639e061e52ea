"""Names a model's inputs, and follows each one's range until it has been seen to vary, whatever the framework."""

import inspect
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from math import isfinite, prod
from typing import Any

from traindbg.conditions.diagnoses.data_evidence import InputRange
from traindbg.runtime.frames import Site, source_of
from traindbg.runtime.models import ModuleInfo

MAX_INPUTS = 1024
_CALLS_A_STEP = 8  # For each input, in training and in evaluation.
_EVALUATED_CALLS = 128  # Between two inspections.
_Key = tuple[str | None, str | None, str]  # A model, a module and an argument.


def positional_names(module: object, method: str) -> tuple[str, ...]:
    """Of the parameters of its class's method, without `self`."""
    kind: Any = type(module)
    return _positional_names(kind, method)


@lru_cache(maxsize=1024)
def _positional_names(kind: Any, method: str) -> tuple[str, ...]:
    function = inspect.getattr_static(kind, method, None)
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return () if code is None else tuple(code.co_varnames[1 : code.co_argcount])


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    return [*((names[at] if at < len(names) else f"args.{at}", each) for at, each in enumerate(args)), *kwargs.items()]


class ConstantInputs:
    """Says which inputs are worth a look, and remembers those that have had just one value."""

    def __init__(self) -> None:
        self._values: dict[_Key, float | None] = {}  # None once it has varied.
        self._calls: Counter[tuple[_Key, bool]] = Counter()
        self._evaluations = 0

    def begin_inspection(self) -> bool:
        """Returns whether some input is constant. Only then are evaluations of interest."""
        self._calls.clear()
        self._evaluations = 0
        return any(value is not None for value in self._values.values())

    def wants_evaluation(self) -> bool:
        self._evaluations += 1
        return self._evaluations <= _EVALUATED_CALLS

    def fact_for(
        self, member: ModuleInfo, argument: str, shape: tuple[int, ...], *, is_evaluation: bool
    ) -> InputRange | None:
        """One that still lacks its range, if this input is to be looked at."""
        key = member.model.name, member.path, argument
        if self._values.get(key, None if is_evaluation or len(self._values) >= MAX_INPUTS else 0) is None:
            return None
        self._calls[key, is_evaluation] += 1
        if self._calls[key, is_evaluation] > _CALLS_A_STEP:
            return None
        return InputRange(*key[:2], argument=argument, is_evaluation=is_evaluation, is_per_sample=prod(shape[1:]) == 1)

    def with_range(self, fact: InputRange, site: Site | None, extremes: Any) -> InputRange | None:
        low, high = map(float, extremes)
        if not (isfinite(low) and isfinite(high)):
            return None
        if not fact.is_evaluation:
            # An input that is constant by design, such as a mask, is followed no further than one that varies.
            key, may_matter = (fact.model, fact.name, fact.argument), fact.is_per_sample or fact.is_only_input
            self._values[key] = low if may_matter and low == high == self._values.get(key, low) else None
        return replace(fact, low=low, high=high, source=source_of(site))
