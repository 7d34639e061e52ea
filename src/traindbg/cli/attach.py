"""`traindbg attach`: a console for a live job."""

from __future__ import annotations

import argparse

from traindbg.cli.arguments import add_live_rank, add_run


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "attach",
        help="open a console on a live job",
        description="Open a console on a live job. It takes the actions of `traindbg ctl`; `help` lists them.",
    )
    add_run(parser)
    add_live_rank(parser)
    parser.set_defaults(handler=attach)


def attach(args: argparse.Namespace) -> int:
    from traindbg.cli.console.console import Console

    return Console(args.run, args.rank).run()
