"""The DATA argument and the read options, which every command that takes logs shares."""

import argparse
from typing import TYPE_CHECKING

from lumen_id import datasets
from lumen_id._progress import log
from lumen_id.cli._options import add_repeated, assignment

if TYPE_CHECKING:
    from lumen_id.datasets.internal import Settings

_KEYS = "rate recorded_rate time time_unit time_format layout decimal encoding sheet max_gap causal burn merge align"


def add_data(parser: argparse.ArgumentParser, many: bool = True) -> None:
    """Add DATA, and the options that say how to read it."""
    parser.add_argument(
        "data", metavar="DATA", nargs="+" if many else None, help="a log, a folder of logs, or stored runs"
    )
    _add_whole_logs(add_reading(parser))


def add_reading(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the options that say how to read rows, whether of a log or of a stream."""
    group = parser.add_argument_group("reading logs")
    add = group.add_argument
    add("--map", metavar="FILE.toml", help="a channel map; `info --draft-map` writes a first one")
    add(
        "--rate",
        type=float,
        metavar="HZ",
        help="resample to this rate; without a time column, the log's rate",
    )
    add("--recorded-rate", type=float, metavar="HZ", help="the log's true rate, whatever the log says")
    add("--time", metavar="COLUMN", help="the time column")
    add("--time-unit", metavar="UNIT", help="its unit: s, ms, us, ns, min, h or d")
    add("--time-format", metavar="FORMAT", help="its form, such as '%%d/%%m/%%Y %%H:%%M:%%S'")
    add("--decimal", choices=("point", "comma"), help="the decimal mark")
    add("--encoding", metavar="NAME", help="of text that is neither Unicode nor Western European")
    add("--max-gap", type=float, metavar="SECONDS", help="the longest gap that resampling fills")
    return group


def _add_whole_logs(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--layout", choices=("columns", "rows"), help="whether channels are in columns or in rows")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add(
        "--centred",
        dest="causal",
        action="store_const",
        const=False,
        help="resample without delay; not causal",
    )
    add("--burn", action="store_const", const=True, help="cut each log to its burns")
    add("--burn-channel", dest="burn", metavar="CHANNEL", help="cut to the burns that this channel shows")
    add(
        "--merge",
        action="store_const",
        const=True,
        help="join the logs into one run, as from several loggers",
    )
    add_repeated(group, "--clock-offset", assignment, "LOG=SECONDS", "add this to a log's clock")
    add("--align", metavar="CHANNEL", help="with --merge, find the clock offsets from this shared channel")


def read_settings(arguments: argparse.Namespace) -> "Settings":
    """The channel map, with the options applied over it."""
    from lumen_id.datasets.internal import load_settings

    settings = load_settings(arguments.map, **{key: getattr(arguments, key, None) for key in _KEYS.split()})
    for name, seconds in getattr(arguments, "clock_offset", ()):
        settings.files.setdefault(name, {})["clock_offset"] = seconds
    return settings


def read_data(arguments: argparse.Namespace, *, skip_bad: bool = False) -> "datasets.Runs":
    """The runs of DATA. A command that passes ``skip_bad`` returns `exit_status` of them."""
    return datasets.read(arguments.data, channel_map=read_settings(arguments), skip_bad=skip_bad)


def exit_status(
    result: "datasets.Runs | datasets.Summary | datasets.Imported", failed: object = False
) -> int:
    """1 if the command ``failed`` or, with a last word on it, if any log was skipped."""
    if result.skipped:
        log.warning("The result leaves out %d of the logs, which could not be read.", len(result.skipped))
    return int(bool(result.skipped or failed))
