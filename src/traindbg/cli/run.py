"""`traindbg run`: runs a script as Python would, and watches it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn, get_args

from traindbg.records import OnFault, Options

OPTIONS_WITH_VALUE = ("--out", "--on-fault", "--watch", "--ignore", "--record-every")


def register(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser(
        "run",
        help="run a training script and record it",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | LAUNCHER) [ARGS ...]",
        description="Runs SCRIPT, MODULE or a launcher such as torchrun as python would, and records the training "
        "in it and in the processes that it starts. ARGS reach it untouched.",
        epilog="Exits with the script's own status, or with 3 when traindbg halted the job.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder, new or empty (default: a new one in traindbg-runs/)"
    )
    parser.add_argument(
        "--on-fault",
        choices=get_args(OnFault),
        default=Options.on_fault,
        help="what to do when a NaN or Inf is about to spoil the weights (default: %(default)s)",
    )
    parser.add_argument(
        "--watch",
        action="append",
        default=[],
        help="'CONDITION [param=value ...] [on GLOB ...] [then warn|halt]', or 'recommended'; repeatable",
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KIND", help="a diagnosis to keep quiet about; repeatable"
    )
    parser.add_argument(
        "--record-every",
        type=_positive,
        default=Options.record_every,
        metavar="N",
        help="keep the statistics of every Nth step only; every step is still checked for NaN and Inf",
    )
    parser.add_argument("--pdb", action="store_true", help="open the debugger at the guilty op")
    parser.set_defaults(handler=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def split_at_target(words: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the rest. argparse must not see the rest: it would eat a `--` and answer a `--help`."""
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "-":
        word, after = words[index], words[index + 1 :]
        if word == "--":
            return words[:index], [word, *after]
        if word.startswith("-m"):
            return words[:index], ["-m", *([word[2:]] if word[2:] else []), *after]
        index += 2 if word in OPTIONS_WITH_VALUE else 1
    return words[:index], words[index:]


def run(args: argparse.Namespace) -> NoReturn:
    from traindbg.conditions.watches import validate_options
    from traindbg.launch.runner import run_and_exit
    from traindbg.launch.target import find_target

    options = Options(
        on_fault=args.on_fault,
        pdb=args.pdb,
        watches=tuple(args.watch),
        ignore=tuple(args.ignore),
        record_every=args.record_every,
    )
    validate_options(options)
    run_and_exit(find_target(args.target), args.out, options)
