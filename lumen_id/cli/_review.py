"""The command ``review``."""

import argparse

from lumen_id import datasets, diagnosis, reports
from lumen_id.cli._options import Commands, add_command, add_results, keywords, print_json, print_table
from lumen_id.cli._reading import add_data, exit_status, read_data, read_settings

_DETAILED = 3  # firings: of more, only the verdicts and findings are printed
_LISTED = 12  # findings, trends, or channels of a hold


def register(commands: Commands) -> None:
    parser = add_command(commands, "review", _review)
    add_data(parser)
    add = parser.add_argument
    add("--baseline", nargs="+", action="extend", metavar="DATA", help="earlier firings that went well")
    add("--limits", metavar="FILE.toml", help="red lines by phase, and your own events and phases")
    add("--prediction", metavar="DATA", help="what was expected before the test")
    add("--model", metavar="MODEL", help="a model that predicts each firing from its commands")
    add("--lead", metavar="CHANNEL", help="what shows the burn (default: the chamber pressure or the thrust)")
    add(
        "--order",
        choices=("auto", "given"),
        default="auto",
        help="of the firings in the trends, as for `life`",
    )
    add("--history", metavar="OUT", help="write each firing's metrics as .csv or .nc, for `life metrics`")
    add("--strict", action="store_true", help="exit with 1 unless every firing is normal")
    add_results(parser)


def _review(arguments: argparse.Namespace) -> int:
    """Was each firing normal? If not, when and where did it first go wrong?

    The exit status is 0 whatever the verdict, unless --strict is given. It is 1 if a log could not be read.
    """
    runs = read_data(arguments, skip_bad=True)
    baseline = arguments.baseline and datasets.read(arguments.baseline, channel_map=read_settings(arguments))
    options = keywords(arguments, "limits", "prediction", "model", "lead", "order")
    result = diagnosis.review(runs, baseline=baseline, **options)
    if arguments.history:
        datasets.write_table(result.history, arguments.history, units=True)
    if arguments.report:
        reports.review_report(result, arguments.report)
    if arguments.json:
        print_json(result.to_json())
    else:
        _print(result)
    return exit_status(runs, arguments.strict and any(run.verdict != "normal" for run in result.runs))


def _print(result: "diagnosis.Review") -> None:
    from lumen_id.reports.internal import headline, hold_table, phase_table

    for run in result.runs:
        print(f"{run.name}: {headline(run)}")
        _print_some([f"{number}. {finding.text}" for number, finding in enumerate(run.findings, 1)])
        _print_some([f"Note: {note}" for note in run.notes])
        if len(result.runs) <= _DETAILED:
            problems = [f"{name} {state}" for name, state in run.sensors.items() if state != "ok"]
            print(f"\nSensors: {len(run.sensors) - len(problems)} of {len(run.sensors)} are ok.")
            _print_some(problems)
            for header, rows in phase_table(run), hold_table(run, _LISTED):
                if rows:
                    print()
                    print_table(header, rows)
            if len(run.sensors) > _LISTED:
                print(f"These are the first {_LISTED} sensors. --json and --report give all.")
            print()
    if result.trends:
        print(f"Trends over {result.history.sizes['time']} firings, oldest first by {result.order}:")
        _print_some([trend.text for trend in result.trends])


def _print_some(lines: list[str]) -> None:
    for line in lines[:_LISTED]:
        print(f"  {line}")
    if len(lines) > _LISTED:
        print(f"  ... and {len(lines) - _LISTED} more, which --json and --report give.")
