"""The ``demo`` command."""

import argparse

from lumen_id import reports
from lumen_id.cli._options import Commands, add_command, add_workers, workers


def register(commands: Commands) -> None:
    parser = add_command(commands, "demo", _demo)
    parser.add_argument("--out", default="lumen-demo", metavar="DIR", help="default: ./lumen-demo")
    add_workers(parser, cluster=False)


def _demo(arguments: argparse.Namespace) -> None:
    """Run the whole chain on the built-in engine, and write a report."""
    with workers(arguments, fork=True) as pool:
        print(reports.demo(arguments.out, workers=pool))
