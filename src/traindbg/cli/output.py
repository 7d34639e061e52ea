"""How commands print: the result on stdout, and messages on stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from traindbg.report.styled import Line, Screen


def print_json(document: object) -> None:
    """One strict JSON document. Non-finite numbers become "nan", "inf" and "-inf"."""
    from traindbg.store.documents import to_document

    sys.stdout.write(json.dumps(to_document(document), allow_nan=False) + "\n")


def print_lines(lines_for: Callable[[Screen], list[Line]]) -> None:
    from traindbg.report.styled import Screen

    screen = Screen.of(sys.stdout)
    sys.stdout.write(screen.render(lines_for(screen)))


def print_skipped(problems: Iterable[str]) -> None:
    """Name the damaged files that a result leaves out."""
    print_warnings(f"{problem}, and was skipped." for problem in problems)


def print_warnings(sentences: Iterable[str]) -> None:
    from traindbg.report.styled import Screen

    lines = ([("warning", "bold yellow"), (f": {sentence}", "")] for sentence in sentences)
    sys.stderr.write(Screen.of(sys.stderr).render(lines))
