"""The commands that judge a series of runs: ``life`` and ``score``."""

import argparse
import math

from lumen_id import datasets, diagnosis, estimators, models, reports
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_repeated,
    add_results,
    add_workers,
    assignment,
    keywords,
    names,
    print_json,
    print_table,
    workers,
)
from lumen_id.cli._reading import add_data, exit_status, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "life", _life)
    parser.add_argument("model", metavar="MODEL", help="a model file, or the word 'metrics'")
    add_data(parser)
    parser.add_argument(
        "--limit",
        type=_limits,
        action="extend",
        required=True,
        metavar="FACTOR=VALUE",
        help="the health at which life ends; repeat it, or list several with commas",
    )
    parser.add_argument(
        "--clock",
        choices=("seconds", "firings"),
        default="seconds",
        help="what wears the unit (default: seconds)",
    )
    parser.add_argument(
        "--order",
        choices=("auto", "given"),
        default="auto",
        help="by recorded times, then by dates and numbers in file names (default); or oldest first as given",
    )
    parser.add_argument("--history", metavar="OUT", help="write the health history, as .csv or .nc")
    add_repeated(parser, "--fleet", str, "PATH", "other units' histories: a folder or file; may repeat")
    add_results(parser)

    parser = add_command(commands, "score", _score)
    parser.add_argument("diagnoser", metavar="DIAGNOSER", help="a diagnoser file")
    add_data(parser)
    parser.add_argument("--label", required=True, metavar="COLUMN", help="each sample's fault, or 'healthy'")
    parser.add_argument(
        "--size", metavar="COLUMN", help="each fault's true size (default: the run's metadata)"
    )
    add_repeated(parser, "--same", names, "A,B", "fault names that count as one; may repeat")
    parser.add_argument(
        "--within",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="the delay that a detectable size must meet",
    )
    add_workers(parser)
    add_results(parser)


def _limits(text: str) -> list[tuple[str, float]]:
    try:
        return [assignment(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write it as FACTOR=VALUE, such as eta_ft=0.85, not {text!r}"
        ) from None


def _life(arguments: argparse.Namespace) -> int:
    """Health over a series of firings, and the life that remains.

    DATA holds one unit's firings. With the word 'metrics' for MODEL, DATA is what `review --history` wrote, and
    the limits are on its metrics. The exit status is 1 if no life remains, or if it was not assessed.
    """
    model = None if arguments.model == "metrics" else models.load_model(arguments.model)
    limits = dict(arguments.limit)
    fleet = estimators.fit_fleet(arguments.fleet, limits=limits) if arguments.fleet else None
    runs = read_data(arguments, skip_bad=True)
    result = estimators.life(
        model, runs, limits=limits, fleet=fleet, clock=arguments.clock, order=arguments.order
    )
    if arguments.history:
        datasets.write_table(result.history, arguments.history)
    if arguments.report:
        reports.life_report(result, arguments.report)
    if arguments.json:
        print_json(result.to_json())
    else:
        from lumen_id.reports.internal import life_summary, life_table, order_words

        print(life_summary(result), end="\n\n")
        print_table(*life_table(result))
        print(f"\n{order_words(result)}")
    return exit_status(runs, result.skipped or result.status in ("worn out", "not assessed"))


def _score(arguments: argparse.Namespace) -> int:
    """Detection and isolation figures over labelled runs."""
    diagnoser, runs = diagnosis.load_diagnoser(arguments.diagnoser), read_data(arguments, skip_bad=True)
    options = keywords(arguments, "label", "size", "same", "within")
    with workers(arguments, fork=True) as pool:
        scores = diagnosis.score(diagnoser, runs, workers=pool, **options)
    if arguments.report:
        reports.score_report(scores, arguments.report)
    if arguments.json:
        print_json(scores.to_json())
    else:
        from lumen_id.reports.internal import score_summary, score_tables

        print(score_summary(scores))
        for table in score_tables(scores):
            print()
            print_table(*table)
    return exit_status(runs, scores.skipped)
