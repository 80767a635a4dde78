"""The ``design`` command."""

import argparse

from lumen_id import control, reports
from lumen_id._controllers import CONTROLLERS
from lumen_id._files import check_writable
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_effort,
    add_results,
    add_workers,
    keywords,
    print_json,
    print_table,
    workers,
)
from lumen_id.cli._reading import add_data, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "design", _design)
    add_data(parser)
    add = parser.add_argument
    add("--task", required=True, metavar="FILE.toml", help="with the tables [commands] and [track]")
    add("--controller", choices=list(CONTROLLERS), default="adaptive-mpc", help="default: %(default)s")
    add("--model", metavar="MODEL", help="use this model, and fit none")
    add_effort(parser)
    add_results(parser)
    add_workers(parser)
    add("--out", required=True, metavar="controller.nc")


def _design(arguments: argparse.Namespace) -> None:
    """Design a controller from logs and a task file.

    It fits a model, tunes the controller and its monitor on that, and predicts how they do beside a tuned PI.
    """
    from lumen_id.reports.internal import design_lines, design_table

    check_writable(arguments.out)
    options = keywords(arguments, "task", "controller", "model", "effort", "seed")
    with workers(arguments) as pool:
        controller = control.design(read_data(arguments), workers=pool, **options)
    controller.save(arguments.out)
    if arguments.json:
        print_json({"controller": controller.kind, "sensors": controller.sensors} | controller.summary)
    else:
        print(controller, f"Sensors: {', '.join(controller.sensors)}", "", sep="\n")
        print_table(*design_table(controller))
        print("", *design_lines(controller), *controller.summary["advice"], sep="\n")
    if arguments.report:
        reports.design_report(controller, arguments.report)
