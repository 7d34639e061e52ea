"""The conditions and diagnoses, for people."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from traindbg.conditions.condition import Condition
from traindbg.conditions.diagnoses.catalogue import DIAGNOSES
from traindbg.conditions.listing import by_target
from traindbg.conditions.watches import GRAMMAR
from traindbg.report.styled import Line, Screen


def conditions_lines(conditions: Sequence[Condition], screen: Screen) -> list[Line]:
    indent = 4 + max(map(len, [*DIAGNOSES, *(condition.id for condition in conditions)]))

    def entry(name: str, summary: str, defaults: Mapping[str, float | None]) -> list[Line]:
        settings = " ".join(_setting(*pair) for pair in defaults.items())
        rows = [(row, "") for row in screen.wrap(summary, indent)]
        rows += [(row, "cyan") for row in screen.wrap(settings, indent) if row]
        return [[(f"  {'' if number else name}".ljust(indent), "bold"), row] for number, row in enumerate(rows)]

    lines: list[Line] = []
    for target, group in by_target(conditions).items():
        lines.append([(f"Conditions on {target}s", "bold green")])
        for each in group:
            lines += entry(each.id, each.summary, {parameter.name: parameter.default for parameter in each.parameters})
        lines.append([])
    lines.append(
        [("Diagnoses", "bold green"), (", on by default. Tune one with --watch, silence it with --ignore.", "")]
    )
    for kind, description in DIAGNOSES.items():
        lines += entry(kind, description.summary, description.parameters)
    return [*lines, [], [("A watch", "bold"), (f" is `{GRAMMAR}`, or `recommended`.", "")]]


def _setting(name: str, default: float | None) -> str:
    if default is None:
        return name
    return f"{name}={str(default).lower() if isinstance(default, bool) else format(default, 'g')}"
