"""`traindbg check`: watches, held against a recorded run."""

from __future__ import annotations

import argparse
from functools import partial

from traindbg.cli.arguments import add_json, add_run
from traindbg.cli.output import print_json, print_lines, print_warnings


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "check",
        help="check watches against a recorded run",
        description="Check watches against a recorded run. The job may still be running.",
        epilog="Exits 2 when a watch matches nothing, or the record lacks what it needs.",
    )
    add_run(parser, or_foreign=True)
    parser.add_argument(
        "--watch",
        action="append",
        required=True,
        help="'CONDITION [param=value ...] [on GLOB ...]', a diagnosis, or 'recommended'; repeatable",
    )
    add_json(parser, "print one JSON document, with every hit")
    parser.set_defaults(handler=check)


def check(args: argparse.Namespace) -> int:
    from traindbg.conditions.recheck import recheck
    from traindbg.formats.opening import open_folder
    from traindbg.report.check_text import check_lines

    run = open_folder(args.run)
    result = recheck(run, args.watch)
    if args.json:
        print_json(
            {
                "hits": result.hit_documents(),
                "complete": result.is_complete,
                "unjudged": result.unjudged_documents(),
                "gaps": run.gaps,
            }
        )
        print_warnings([*result.caveats, *(f"The record lacks {gap.part}: {gap.reason}" for gap in run.gaps)])
    else:
        print_lines(partial(check_lines, run, result))
    return 0
