"""The ``dynamics`` command."""

import argparse

from lumen_id import fitting, reports
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_repeated,
    add_results,
    assignment,
    keywords,
    names,
    print_json,
    print_table,
)


def register(commands: Commands) -> None:
    parser = add_command(commands, "dynamics", _dynamics)
    parser.add_argument("model", metavar="MODEL")
    add_repeated(parser, "--at", assignment, "NAME=VALUE", "an input's value there (default: nominal)")
    parser.add_argument("--inputs", type=names, metavar="A,B", help="describe only these (default: all)")
    parser.add_argument("--outputs", type=names, metavar="C,D", help="describe only these (default: all)")
    add_results(parser)


def _dynamics(arguments: argparse.Namespace) -> None:
    """Give a model's gains, time constants and dead times at an operating point."""
    from lumen_id.reports.internal import dynamics_json, dynamics_notes, dynamics_preamble, dynamics_table

    result = fitting.dynamics(
        arguments.model, at=dict(arguments.at), **keywords(arguments, "inputs", "outputs")
    )
    if arguments.report:
        reports.dynamics_report(result, arguments.report)
    if arguments.json:
        print_json(dynamics_json(result))
        return
    print(*dynamics_preamble(result), "", sep="\n")
    print_table(*dynamics_table(result))
    if notes := dynamics_notes(result):
        print("", *(f"Note: {note}" for note in notes), sep="\n")
