"""Tells the user's code from libraries', and finds the line that is running."""

import dis
import linecache
import os
import sys
import sysconfig
from enum import Enum
from functools import lru_cache
from inspect import CO_OPTIMIZED
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from traindbg.core.cells import source_name
from traindbg.core.package import OUR_FOLDER, RELAY
from traindbg.core.records import Source
from traindbg.store.masking import mask_text

_NEIGHBOURS = 2
_framework_paths: set[str] = set()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Author(Enum):
    """Who wrote a file."""

    USER = 1
    LIBRARY = 2
    FRAMEWORK = 3
    PYTHON = 4
    TRAINDBG = 5


_USER, _LIBRARY = Author.USER, Author.LIBRARY
_new_tuple = tuple.__new__


class Site(NamedTuple):
    """An instruction in a function. Its line is looked up only when needed, which is rarely."""

    code: CodeType
    instruction: int

    @property
    def file(self) -> str:
        """As people know it."""
        return source_name(self.code.co_filename)

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.instruction < end)
        return next(lines, None) or self.code.co_firstlineno


class Place(NamedTuple):
    """The innermost frame in the user's code, and the library frame further in, if any."""

    user: Site | None = None
    library: Site | None = None

    @property
    def site(self) -> Site | None:
        return self.user or self.library


@lru_cache(maxsize=4096)
def author_of(file: str) -> Author:
    if file.startswith(OUR_FOLDER):
        return Author.TRAINDBG
    if any(path in file for path in _framework_paths):
        return Author.FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return Author.LIBRARY
    if file.startswith((_STANDARD_LIBRARY, "<frozen")):
        return Author.PYTHON
    return Author.USER


def add_framework_paths(*paths: str) -> None:
    """A file whose path holds one of these is the framework's, and no finding points into it."""
    _framework_paths.update(paths)
    author_of.cache_clear()


def is_users(thing: object) -> bool:
    """Whether the user wrote this class, function or Python module."""
    if isinstance(thing, FunctionType):
        return author_of(thing.__code__.co_filename) is Author.USER
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (file is not None and author_of(file) is Author.USER)


def place_of(frame: FrameType | None, boundary: FrameType | None = None) -> Place:
    """Where `frame` stands, looking no further out than `boundary`."""
    library = None
    while frame is not None and frame is not boundary:
        code = frame.f_code
        author = author_of(code.co_filename)
        # This runs for each op outside a model, so it skips the named tuples' slow constructors.
        if code.co_name == RELAY:
            pass
        elif author is _USER:
            return _new_tuple(Place, (_new_tuple(Site, (code, frame.f_lasti)), library))
        elif author is _LIBRARY and library is None:
            library = _new_tuple(Site, (code, frame.f_lasti))
        frame = frame.f_back
    return Place(None, library)


def user_frame(frame: FrameType | None, boundary: FrameType | None = None) -> FrameType | None:
    while frame is not None and frame is not boundary:
        if author_of(frame.f_code.co_filename) is Author.USER:
            return frame
        frame = frame.f_back
    return None


def source_of(site: Site | None) -> Source | None:
    return None if site is None else source_at(site.code.co_filename, site.line, site.code.co_name, site)


def source_at(file: str, line: int, function: str, site: Site | None = None) -> Source:
    lines = [text.rstrip("\r\n") for text in linecache.getlines(file)]
    first = max(1, line - _NEIGHBOURS)
    text = lines[first - 1 : line + _NEIGHBOURS]
    columns = _columns(site, lines[line - 1]) if site and line <= len(lines) else None
    masked = [mask_text(each, is_python=True) for each in text]
    if columns is not None and masked[line - first] != text[line - first]:
        columns = None
    return Source(source_name(file), line, function, first, masked, columns)


def _columns(site: Site, text: str) -> tuple[int, int] | None:
    if sys.version_info < (3, 11):
        return None
    line, last_line, start, end = next(islice(site.code.co_positions(), site.instruction // 2, None))
    if start is None or end is None:
        return None
    encoded = text.encode()  # Python counts columns in UTF-8 bytes.
    before, through = encoded[:start], encoded[:end] if last_line == line else encoded
    return len(before.decode(errors="ignore")), len(through.decode(errors="ignore"))


def assignment_of(instance: object, attribute: str) -> Site | None:
    """Where the methods of its class first assign this attribute."""
    functions = (each for kind in type(instance).__mro__ for each in vars(kind).values() if type(each) is FunctionType)
    for function in sorted(filter(is_users, functions), key=lambda each: each.__name__ != "__init__"):
        for instruction in dis.get_instructions(function):
            if instruction.opname == "STORE_ATTR" and instruction.argval == attribute:
                return Site(function.__code__, instruction.offset)
    return None


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps what `f_locals` showed, and so would keep the job's old tensors alive."""
    shown, code = frame.f_locals, frame.f_code
    variables = dict(shown)
    is_snapshot = type(shown) is dict and code.co_flags & CO_OPTIMIZED and frame.f_trace is None
    if is_snapshot and sys.getrefcount(shown) <= 3:  # Otherwise the job has called `locals()`, and holds it.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return variables


def variable_name(value: object, frame: FrameType | None) -> str | None:
    """What the user's running code calls this value."""
    while (frame := user_frame(frame)) is not None:
        for variables in (variables_of(frame), frame.f_globals.copy()):
            names = [name for name, each in variables.items() if each is value and not name.startswith("_")]
            if names:
                return names[0]
        frame = frame.f_back
    return None
