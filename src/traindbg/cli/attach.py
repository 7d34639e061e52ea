"""`traindbg attach`: a console for a live job."""

from __future__ import annotations

import argparse
from pathlib import Path


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "attach",
        help="open a console on a live job",
        description="Open a console on a live job. It takes the actions of `traindbg ctl`; `help` lists them.",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("--rank", type=int, help="the rank to look at (default: the lowest on this machine)")
    parser.set_defaults(handler=attach)


def attach(args: argparse.Namespace) -> int:
    from traindbg.cli.console.console import Console

    return Console(args.run, args.rank).run()
