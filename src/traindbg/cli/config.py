"""`traindbg config`: the settings in force, and reading and writing one."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from typing import TYPE_CHECKING

from traindbg.cli.arguments import add_json
from traindbg.cli.output import print_json, print_lines, print_warnings
from traindbg.cli.setting_flags import add_file_flags, add_setting_flags, read_flags

if TYPE_CHECKING:
    from traindbg.settings.resolved import Settings

_COLUMNS = ("key", "value", "origin")


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "config",
        help="list, read and write the settings",
        description="Lists the settings that `traindbg run` would use here, and where each comes from. "
        "It takes the flags of `run` too.",
        allow_abbrev=False,
    )
    parser.set_defaults(handler=config, action="list", key=None, values=[])
    _add_flags(parser)
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION")
    for name, meaning in (
        ("list", "every value and its origin (the default)"),
        ("get", "print one value"),
        ("set", "write one setting into the file, keeping its comments and layout"),
        ("unset", "remove one key from the file"),
        ("endpoints", "the endpoints in protobuf text format, as --endpoints takes them"),
    ):
        # Without defaults of its own, an action leaves the flags before it as they are.
        action = actions.add_parser(name, help=meaning, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        if name in ("get", "set", "unset"):
            action.add_argument("key", metavar="KEY")
        if name == "set":
            action.add_argument("values", nargs="+", metavar="VALUE")
        _add_flags(action)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_file_flags(parser)
    add_setting_flags(parser, shown=False)
    add_json(parser)


def config(args: argparse.Namespace) -> int:
    from traindbg.launch.configuring import load_settings
    from traindbg.settings.resolved import SettingsFile

    file = SettingsFile.choose(args.config, args.config_delimiter)
    if args.action in ("set", "unset"):
        from traindbg.launch.configuring import write_setting

        print_warnings(write_setting(file, args.key, args.values))
        if args.json:
            print_json({"file": file.path, "key": args.key, "values": args.values})
        return 0
    settings = load_settings(read_flags(args), file, may_import=True)
    print_warnings(settings.notices)
    {"get": _get, "endpoints": _endpoints}.get(args.action, _list)(settings, args)
    return 0


def _list(settings: Settings, args: argparse.Namespace) -> None:
    from traindbg.report.table_text import table_lines

    rows = settings.describe()
    if args.json:
        print_json({"file": settings.file.path if settings.file.path.exists() else None, "settings": rows})
    else:
        print_lines(partial(table_lines, _COLUMNS, [[row[column] for column in _COLUMNS] for row in rows]))


def _get(settings: Settings, args: argparse.Namespace) -> None:
    from traindbg.launch.configuring import describe_key

    row = describe_key(settings, args.key)
    if args.json:
        print_json(row)
    else:
        print_lines(lambda _: [[(row["value"], "")]])


def _endpoints(settings: Settings, args: argparse.Namespace) -> None:
    from traindbg.endpoints.registry import Endpoints
    from traindbg.settings.endpoint_file import endpoints_text

    if args.json:
        print_json({"endpoints": Endpoints(settings.options.endpoints).describe()})
    else:
        sys.stdout.write(endpoints_text(settings.options.endpoints))
