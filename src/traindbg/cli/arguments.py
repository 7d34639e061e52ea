"""The arguments that several commands take."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_run(parser: argparse.ArgumentParser, *, or_foreign: bool = False) -> None:
    help = "a run folder, or another tool's dump or summary" if or_foreign else "a run folder"
    parser.add_argument("run", metavar="RUN", type=Path, help=help)


def add_json(parser: argparse._ActionsContainer, help: str = "print one JSON document") -> None:
    parser.add_argument("--json", action="store_true", help=help)


def add_live_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=int, help="the rank to look at (default: the lowest on this machine)")
