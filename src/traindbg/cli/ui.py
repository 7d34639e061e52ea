"""`traindbg ui`: the pages, served for every run under a folder."""

from __future__ import annotations

import argparse
import gc
import sys
from pathlib import Path


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "ui",
        help="look at runs in a browser",
        description="Serve the pages for the runs under ROOT, and print their address. Ctrl-C stops the server.",
    )
    parser.add_argument(
        "root", metavar="ROOT", type=Path, nargs="?", help="a run, or a folder of runs (default: traindbg-runs, or .)"
    )
    parser.add_argument("--port", type=int, metavar="N", help="default: 8642, or any free one if that is taken")
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="where to listen (default: %(default)s)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a proxy's host name; repeatable"
    )
    parser.add_argument("--base-path", default="", metavar="PATH", help="a prefix that a proxy leaves on its requests")
    parser.add_argument("--json", action="store_true", help="print the address as one JSON document")
    parser.set_defaults(handler=ui)


def ui(args: argparse.Namespace) -> int:
    from traindbg.cli.output import print_json, print_warnings
    from traindbg.server.root import Root
    from traindbg.server.serving import Site

    site = Site(Root(args.root), args.host, args.port, args.allow_host, args.base_path)
    if not site.is_private:
        print_warnings([f"Other machines can reach {args.host}, and nothing is encrypted. An SSH tunnel is safer."])
    print(f"Serving {site.root.path}. Ctrl-C stops the server.", file=sys.stderr)
    if args.json:
        print_json({"url": site.url})
    else:
        print(site.url)
    sys.stdout.flush()
    gc.freeze()  # Else a large answer has the collector walk all that was imported, again and again.
    site.serve()
    return 0
