"""The commands of the built-in engines: simulate and calibrate."""

import argparse
from dataclasses import asdict, fields

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.cli._fmu import simulate_fmu
from lumen_id.cli._options import Commands, add_command, add_workers, names, print_json, print_table, workers


def register(commands: Commands) -> None:
    parser = add_command(commands, "simulate", _simulate)
    parser.add_argument("--plant", choices=("lumen", "gas-generator"), help="which engine (default: lumen)")
    parser.add_argument(
        "--fmu", metavar="FILE.fmu", help="run this simulator, as --recipe says. An FMU is a program"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--campaign",
        choices=("excitation", "health", "faults", "firings"),
        help="open-loop test runs. Only lumen has health, and only gas-generator has firings, its default. "
        "With --fmu: only this part of the recipe",
    )
    source.add_argument(
        "--case", type=int, metavar="N", help="episodes of case 1 to 7, under a built-in PI loop"
    )
    parser.add_argument("--recipe", metavar="FILE.toml", help="a stored campaign; other options override it")
    parser.add_argument("--runs", type=int, metavar="K", help="how many (default: 1)")
    parser.add_argument("--seed", type=int, metavar="S", help="default: 0")
    parser.add_argument("--envelope", choices=("public", "full"), help="default: full")
    parser.add_argument(
        "--valves", type=int, choices=(2, 4, 5, 6), help="how many are commanded (default: 2)"
    )
    parser.add_argument(
        "--duration",
        type=float,
        metavar="SECONDS",
        help="default: 60, 30 for faults and cases, 20 for a firing",
    )
    parser.add_argument("--scatter", action="store_true", default=None, help="another engine for each run")
    parser.add_argument("--health", type=names, metavar="A,B", help="the factors that wander (default: all)")
    parser.add_argument("--noise", type=float, metavar="FACTOR", help="on the sensor noise (default: 1)")
    parser.add_argument(
        "--style", choices=("clean", "hot-fire"), help="hot-fire adds start-up, shutdown and gaps"
    )
    parser.add_argument("--out", required=True, help="runs.nc, or a folder for a campaign that can resume")
    add_workers(parser)

    parser = add_command(commands, "calibrate", _calibrate)
    parser.add_argument("--check", action="store_true", help="fit nothing, and compare the shipped engine")
    parser.add_argument("--out", metavar="FILE.json", help="write the fitted parameters")
    parser.add_argument("--methane", metavar="FILE.npy", help="also tabulate methane anew (needs CoolProp)")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")


def _simulate(arguments: argparse.Namespace) -> int:
    """Make runs of a built-in engine, or of an FMU.

    Both engines are stand-ins, built on published figures. Their runs are not those of any real engine.
    The exit status is 1 if an FMU failed in any run.
    """
    if arguments.fmu:
        return simulate_fmu(arguments)
    if arguments.recipe and (arguments.campaign or arguments.case is not None):
        raise LumenError(
            "An engine's recipe names its own campaign or case. Leave out --campaign and --case."
        )
    from lumen_id.engine import Campaign, write_campaign
    from lumen_id.engine.internal import read_recipe

    given = {
        f.name: value for f in fields(Campaign) if (value := getattr(arguments, f.name, None)) is not None
    }
    campaign = read_recipe(arguments.recipe, given) if arguments.recipe else Campaign(**given)
    with workers(arguments, fork=True) as pool:
        write_campaign(arguments.out, campaign, workers=pool)
    log.info("Wrote %d run%s to %s.", campaign.runs, "s" * (campaign.runs > 1), arguments.out)
    return 0


def _calibrate(arguments: argparse.Namespace) -> int:
    """Fit the built-in engine to DLR's published figures, and print both side by side.

    The fit takes about a minute. The command fails if a figure misses its tolerance.
    """
    from lumen_id.engine import calibrate, compare_with_published
    from lumen_id.engine.internal import write_table

    if arguments.check and arguments.out:
        raise LumenError("With --check nothing is fitted, so there is nothing for --out. Leave one out.")
    if arguments.methane:
        write_table(arguments.methane)
    figures = compare_with_published(None if arguments.check else calibrate(arguments.out))
    if arguments.json:
        print_json([asdict(figure) | {"met": figure.met} for figure in figures])
    else:
        verdicts = {True: "yes", False: "NO", None: ""}
        rows = [(f.test, f.quantity, f.published, f.ours, verdicts[f.met]) for f in figures]
        print_table(("test", "quantity", "DLR", "ours", "within tolerance"), rows)
    return int(any(figure.met is False for figure in figures))
