"""Turns live frames and exceptions into records. Importing this loads no NumPy."""

import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import NamedTuple

from traindbg.core.package import RELAY
from traindbg.core.records import Frame, Raised, Source, Stack
from traindbg.core.threads import reading_frames
from traindbg.runtime.frames import Author, Site, author_of, source_of
from traindbg.store.masking import mask_text, secrets_of_environment
from traindbg.store.stack_dumps import is_entry

MOST_FRAMES = 100
MOST_EXCEPTIONS = 8
LONGEST_MESSAGE = 8000
_DEBUGGERS = re.compile(r"/(?:bdb|pdb|cmd|code|getpass)\.py$|/(?:pydevd\w*|debugpy|pudb|prompt_toolkit)/")
_READS_THE_TERMINAL = re.compile(r"(?<![\w.])input\s*\(|\bstdin\b")

_whole_tracebacks: list[tuple[BaseException, TracebackType | None]] = []


class Visit(NamedTuple):
    """A frame with the place where it stood. The frame itself moves on, as through a `finally` block."""

    frame: FrameType
    site: Site

    @property
    def author(self) -> Author:
        return Author.TRAINDBG if self.site.code.co_name == RELAY else author_of(self.site.code.co_filename)

    def is_in(self, file: str | tuple[str, ...], *functions: str) -> bool:
        code = self.site.code
        return code.co_filename.endswith(file) and (not functions or code.co_name in functions)


def visits_of(frame: FrameType | None) -> list[Visit]:
    """The outermost first, as everywhere here."""
    visits = []
    with reading_frames():
        while frame is not None and not is_entry(frame.f_code.co_filename, frame.f_code.co_name):
            visits.append(Visit(frame, Site(frame.f_code, frame.f_lasti)))
            frame = frame.f_back
    return visits[::-1]


def keep_traceback(error: BaseException) -> None:
    """For before traindbg's frames are taken out of it. They hold the operands of an op that failed."""
    _whole_tracebacks[:] = [(error, error.__traceback__)]


def visits_in(error: BaseException) -> list[Visit]:
    visits, entry = [], next((whole for each, whole in _whole_tracebacks if each is error), error.__traceback__)
    while entry is not None:
        visits.append(Visit(entry.tb_frame, Site(entry.tb_frame.f_code, entry.tb_lasti)))
        entry = entry.tb_next
    return visits


def innermost(visits: list[Visit], author: Author = Author.USER) -> Visit | None:
    return next((each for each in reversed(visits) if each.author is author), None)


def library_source(visits: list[Visit]) -> Source | None:
    """The innermost frame of a library, where that is further in than the user's code."""
    last = next((each for each in reversed(visits) if each.author in (Author.USER, Author.LIBRARY)), None)
    return source_of(last.site) if last is not None and last.author is Author.LIBRARY else None


def stack_of(visits: list[Visit], rank: int, step: int) -> Stack:
    user = innermost(visits)
    return Stack(_frames(visits), [rank], step, source=source_of(user.site) if user else None)


def _frames(visits: list[Visit]) -> list[Frame]:
    shown = [each for each in visits if each.author is not Author.TRAINDBG]
    del shown[MOST_FRAMES // 2 : -MOST_FRAMES // 2]
    return [
        Frame(
            each.site.file,
            each.site.line,
            each.site.code.co_name,
            text_of(each),
            each.author is Author.USER,
        )
        for each in shown
    ]


def text_of(visit: Visit) -> str:
    return mask_text(linecache.getline(visit.site.code.co_filename, visit.site.line).strip()[:200], is_python=True)


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """The error, and then those that it was raised from or during."""
    current: BaseException | None = error
    for _ in range(MOST_EXCEPTIONS):
        if current is not None:
            yield current
            current = current.__cause__ or (None if current.__suppress_context__ else current.__context__)


def message_of(error: BaseException) -> str:
    with suppress(Exception):
        text = str(error)
        return (
            text
            if len(text) <= LONGEST_MESSAGE
            else f"{text[: LONGEST_MESSAGE // 2]} ... {text[-LONGEST_MESSAGE // 2 :]}"
        )
    return ""


def traceback_of(error: BaseException) -> list[Raised]:
    secrets = secrets_of_environment()
    chain = [
        Raised(type(each).__name__, mask_text(message_of(each), secrets), _frames(visits_in(each)))
        for each in chain_of(error)
    ]
    return chain[::-1]


def awaits_a_person(visits: list[Visit]) -> bool:
    """Whether the thread stands in a debugger or at a prompt."""
    if any(each.author is not Author.USER and _DEBUGGERS.search(each.site.code.co_filename) for each in visits):
        return True
    if not visits:
        return False
    code, line = visits[-1].site.code, linecache.getline(visits[-1].site.code.co_filename, visits[-1].site.line)
    is_notebook = code.co_name == "_input_request"
    return is_notebook or (bool(_READS_THE_TERMINAL.search(line)) if line else "input" in code.co_names)
