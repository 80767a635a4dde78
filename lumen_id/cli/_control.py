"""The ``evaluate`` command."""

import argparse
import sys

from lumen_id import evaluation, reports
from lumen_id._controllers import CONTROLLERS, ORACLE
from lumen_id._files import check_writable
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_results,
    add_workers,
    keywords,
    names,
    print_json,
    print_table,
    workers,
)


def cases(text: str) -> list[int]:
    """A comma-separated list of numbers and ranges, such as ``1,4-7``."""
    ranges = [[int(end) for end in part.split("-", 1)] for part in names(text)]
    return [case for ends in ranges for case in range(ends[0], ends[-1] + 1)[:100]]


def register(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", _evaluate)
    plant = parser.add_mutually_exclusive_group()
    parser.add_argument(
        "--case", type=cases, metavar="N", help="as 2,4-7 (default: 2); with --env, their troubles are added"
    )
    parser.add_argument(
        "--plant", choices=("lumen", "gas-generator"), default="lumen", help="gas-generator: its start-up"
    )
    plant.add_argument("--env", metavar="ID", help="another Gymnasium plant, as ID or module:ID")
    plant.add_argument("--fmu", metavar="FILE.fmu", help="another simulator. An FMU is a program")
    parser.add_argument("--recipe", metavar="FILE.toml", help="with --fmu: its recipe, with a table [track]")
    parser.add_argument(
        "--controller",
        type=names,
        default="pi,mpc,adaptive-mpc",
        metavar="NAME",
        help=f"any of {', '.join(CONTROLLERS)}, {ORACLE}, a saved controller or policy, and module:Class "
        "(default: %(default)s)",
    )
    parser.add_argument("--episodes", type=int, default=20, metavar="K", help="per case (default: 20)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the first episode (default: 0)")
    parser.add_argument("--envelope", choices=("public", "full"), default="full")
    parser.add_argument(
        "--valves",
        type=int,
        choices=(2, 4, 5, 6),
        default=2,
        help="4 is DLR's hot-fire task, and 5 its MPC task",
    )
    parser.add_argument(
        "--model", metavar="MODEL", help="the controllers' model (default: fitted once, and cached)"
    )
    parser.add_argument(
        "--observations",
        type=names,
        metavar="A,A_ref",
        help="with --env: their names; X_ref is the set point of X",
    )
    parser.add_argument("--dt", type=float, metavar="SECONDS", help="with --env: its sample time")
    add_results(parser)
    add_workers(parser)


def _evaluate(arguments: argparse.Namespace) -> None:
    """Compare controllers in closed loop, on the same episodes."""
    if arguments.report:
        check_writable(arguments.report)
    if any(":" in name for name in (*arguments.controller, arguments.env or "")):
        sys.path.append("")  # module:NAME may be in the current folder
    options = keywords(
        arguments, "plant", "episodes", "seed", "envelope", "valves", "model", "env", "observations", "dt"
    )
    options |= keywords(arguments, "fmu", "recipe")
    with workers(arguments) as pool:
        result = evaluation.evaluate(arguments.case, arguments.controller, workers=pool, **options)
    if arguments.json:
        print_json(result.summary())
    else:
        print_table(*result.table())
        if result.episodes["kind"].nunique() > 1:
            for kind in sorted(result.episodes["kind"].unique()):
                print(f"\nOf these, the {kind} episodes:")
                print_table(*result.table(kind=kind))
        if len(arguments.controller) > 1:
            print("\nDifferences in percentage error, with paired 95 % intervals:")
            print_table(*result.difference_table())
    if arguments.report:
        reports.evaluation_report(result, arguments.report)
