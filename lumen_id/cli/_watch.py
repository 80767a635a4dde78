"""The ``watch`` command."""

import argparse
import json
import sys

from lumen_id import live
from lumen_id.cli._options import Commands, add_command, keywords
from lumen_id.cli._reading import add_reading, read_settings


def register(commands: Commands) -> None:
    parser = add_command(commands, "watch", _watch)
    add = parser.add_argument
    add("watched", metavar="FILE", help="a diagnoser, a model, a controller or a policy")
    add("--follow", metavar="FILE.csv", help="read this file as it grows, in place of standard input")
    add("--record", metavar="FILE.csv", help="append every line to this file")
    add(
        "--silence",
        type=float,
        metavar="SECONDS",
        help="also write a line whenever the source pauses this long",
    )
    add(
        "--flag",
        metavar="COLUMN",
        help="for a diagnoser or a controller: not zero while something outside reports a fault",
    )
    add(
        "--factors",
        choices=("auto", "health", "effectiveness", "generic"),
        default="auto",
        help="for a model: what to track (default: its health inputs, or else generic factors)",
    )
    add_reading(parser)


def _watch(arguments: argparse.Namespace) -> None:
    """Answer each row of a live CSV stream with a line of JSON.

    The header and the rows come from standard input. A line has the columns of `diagnose` for a diagnoser, those
    of `track` for a model, and the commands for a controller or a policy.
    """
    options = keywords(arguments, "flag", "factors", "record", "silence")
    options |= {"follow": bool(arguments.follow), "channel_map": read_settings(arguments)}
    for answer in live.watch(arguments.watched, arguments.follow, **options):
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()
