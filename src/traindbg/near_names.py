"""What the user may have meant."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def near_names(word: str, known: Iterable[str]) -> list[str]:
    from difflib import get_close_matches  # Late, because every `run` validates its options and few have a typo.

    return get_close_matches(word, sorted(set(known)))


def did_you_mean(names: Sequence[str]) -> str:
    """A sentence with a space in front, or nothing."""
    return f" Did you mean {either(names)}?" if names else ""


def either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
