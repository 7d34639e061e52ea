"""Replaces attributes of torch for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def patch(cleanup: ExitStack, owner: Any, name: str, wrap: Wrap) -> None:
    """Sets `owner.name` to `wrap(original)` until `cleanup` closes."""
    original = vars(owner)[name]
    is_classmethod = isinstance(original, classmethod)
    function = original.__func__ if is_classmethod else original
    replacement: Any = functools.update_wrapper(wrap(function), function)
    if is_classmethod:
        replacement = classmethod(replacement)

    def undo() -> None:
        # Someone who patched over us still calls our wrapper, so theirs has to stay.
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    cleanup.callback(undo)
