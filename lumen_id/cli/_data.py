"""The commands ``info``, ``import`` and ``excite``."""

import argparse
from typing import Any

from lumen_id import datasets, reports
from lumen_id._errors import check_choice
from lumen_id._progress import log
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_results,
    assignment,
    keywords,
    names,
    print_json,
    print_table,
)
from lumen_id.cli._reading import add_data, exit_status, read_settings


def register(commands: Commands) -> None:
    parser = add_command(commands, "info", _info)
    add_data(parser)
    add_results(parser)
    parser.add_argument("--plot", metavar="FILE.png", help="write an overview plot")
    parser.add_argument("--draft-map", metavar="FILE.toml", help="write a first draft of a channel map")

    parser = add_command(commands, "import", _import)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="runs.nc", help="a .nc or .csv file, or a new folder")

    add = add_command(commands, "excite", _excite).add_argument
    add("--inputs", type=names, required=True, metavar="A,B", help="the commands to excite")
    add(
        "--range",
        type=_ranges,
        action="extend",
        metavar="[A=]LOW:HIGH,...",
        help="amplitude limits (default: 0:1)",
    )
    add("--max-rate", type=_values, action="extend", metavar="[A=]VALUE,...", help="rate limits, per second")
    add(
        "--start",
        type=_values,
        action="extend",
        metavar="[A=]VALUE,...",
        help="values at rest (default: mid-range)",
    )
    add("--signal", choices=("aprbs", "multisine", "chirp"), default="aprbs", help="default: aprbs")
    add("--duration", type=float, default=60.0, metavar="SECONDS", help="default: 60")
    add("--rate", type=float, default=20.0, metavar="HZ", help="samples per second (default: 20)")
    add("--band", type=_span, metavar="LOW:HIGH", help="the frequencies to excite, in Hz")
    add("--rest", type=float, metavar="SECONDS", help="time at rest before and after")
    add("--seed", type=int, default=0)
    add("--out", required=True, metavar="OUT", help="a .csv or .nc file")


def _info(arguments: argparse.Namespace) -> int:
    """Take a first look at logs, as they were recorded."""
    summary = datasets.summarize(arguments.data, channel_map=read_settings(arguments), skip_bad=True)
    if arguments.draft_map:
        summary.write_map(arguments.draft_map)
    if arguments.report:
        reports.overview_report(summary, arguments.report)
    if arguments.plot:
        reports.overview_plot(summary, arguments.plot)
    if arguments.json:
        print_json(summary.to_dict())
        return exit_status(summary)
    for run in summary.runs:
        print(f"{run.name}: {run.headline()}")
        print_table(*run.table())
        print("".join(f"  - {note}\n" for note in run.notes))
    return exit_status(summary)


def _import(arguments: argparse.Namespace) -> int:
    """Put logs on a uniform grid and store them as runs."""
    result = datasets.import_logs(
        arguments.data, arguments.out, channel_map=read_settings(arguments), skip_bad=True
    )
    log.info("Stored %d run%s in %s", len(result.names), "s" * (len(result.names) > 1), arguments.out)
    return exit_status(result)


def _excite(arguments: argparse.Namespace) -> None:
    """Design a test sequence within amplitude and rate limits."""
    limits = dict.fromkeys(arguments.inputs, (0.0, 1.0)) | _by_input(arguments.range, arguments.inputs)
    max_rate, start = (_by_input(pairs, arguments.inputs) for pairs in (arguments.max_rate, arguments.start))
    options = keywords(arguments, "signal", "duration", "rate", "band", "rest", "seed")
    run = datasets.excite(limits, max_rate=max_rate, start=start, **options)
    datasets.write_table(run, arguments.out)
    for name in limits:
        values = run[name].values
        fastest = abs(values[1:] - values[:-1]).max() * arguments.rate
        log.info(
            f"{name}: from {values.min():.4g} to {values.max():.4g}, changing by up to {fastest:.4g} a second"
        )


def _span(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(":"))
    return low, high


def _ranges(text: str) -> list[tuple[str, tuple[float, float]]]:
    return [(name, _span(span)) for name, _, span in (part.rpartition("=") for part in names(text))]


def _values(text: str) -> list[tuple[str, float]]:
    return [assignment(part) if "=" in part else ("", float(part)) for part in names(text)]


def _by_input(pairs: list[tuple[str, Any]] | None, inputs: list[str]) -> dict[str, Any]:
    """Values by input. One without a name is for every input that has none of its own."""
    given = dict(pairs or ())
    shared = dict.fromkeys(inputs, given.pop("")) if "" in given else {}
    for name in given:
        check_choice("input", name, inputs)
    return shared | given
