"""Knows each format by the names in its folders. It is quick, and imports no reader."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SUMMARY_FILE = re.compile(r".*summary\.(?P<time>\d+)(?:\.(?P<device>\d{1,6})\.)?.*_(?P<kind>MS|lineage)")
RANK_FOLDER = re.compile(r"rank_(\d{1,6})")
NUMBER = re.compile(r"[0-9]{1,9}")
_DUMP_FILE = re.compile(r".*\.\d+\.(?:in|out)put\.\d+\..*npy")
_MOST_PROBED = 8


@dataclass(frozen=True)
class Format:
    title: str
    reader: str  # The module in this package that is its `reading.Reader`.
    # Of the names in a folder, those that make it the top of such a run; none if it is not one. It may also accept a
    # piece that was copied out of a run, because the outermost folder that is accepted wins.
    members: Callable[[Path, list[str]], list[str]]
    is_dump: bool = True  # It has no lineage, and may take long to index.
    first_step: int = 0


def names_in(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def _summary_members(path: Path, names: list[str]) -> list[str]:
    return [name for name in names if SUMMARY_FILE.fullmatch(name)]


def _dump_members(path: Path, names: list[str]) -> list[str]:
    ranks = sorted(filter(RANK_FOLDER.fullmatch, names))
    if any(_is_dumped_rank(path / rank) for rank in ranks[:_MOST_PROBED]):  # Checkpoints are kept in `rank_0` too.
        return ranks
    if _has_metadata(names):
        return names
    if not _holds_iterations(path, names, 2):
        return []
    return [name for name in names if NUMBER.fullmatch(name) or name.endswith((".npy", ".csv"))]


def _has_metadata(names: list[str]) -> bool:
    return ".dump_metadata" in names or ("execution_order" in names and "graphs" in names)


def _is_dumped_rank(path: Path) -> bool:
    names = names_in(path)
    nets = (path / name for name in sorted(names)[:_MOST_PROBED])
    return _has_metadata(names) or any(_holds_iterations(net, names_in(net), 2) for net in nets)


def _holds_iterations(path: Path, names: list[str], depth: int) -> bool:
    """Whether it is an iteration's folder, or at most `depth` numbered folders above one."""
    if any(map(_DUMP_FILE.fullmatch, names)) or ("statistic.csv" in names and NUMBER.fullmatch(path.name)):
        return True
    if "mapping.csv" in names and any(name.endswith(".npy") and name[:-4].isdigit() for name in names):
        return True
    numbered = (path / name for name in sorted(filter(NUMBER.fullmatch, names))[:_MOST_PROBED])
    return depth > 0 and any(_holds_iterations(each, names_in(each), depth - 1) for each in numbered)


FORMATS = [
    Format("MindSpore summary", "mindspore_summary", _summary_members, is_dump=False, first_step=1),
    Format("MindSpore dump", "mindspore_dump", _dump_members),
]
