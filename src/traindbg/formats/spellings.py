"""How other tools spell numbers and dtypes in their text files."""

from __future__ import annotations

_MISSING = ("", "n/a", "none", "null")
_TRUTHS = {"true": "1", "false": "0"}
_DTYPES = {"bool_": "bool", "half": "float16", "float": "float32", "double": "float64"}


def number_in(text: str) -> float | None:
    """None for one that is missing. Raises `ValueError` for other words."""
    word = text.strip().lower()
    return None if word in _MISSING else float(_TRUTHS.get(word, word))


def plain_dtype(name: str) -> str:
    """NumPy's name for one in lower case."""
    return _DTYPES.get(name, name)
