"""Options and output formats that several commands share."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lumen_id._workers import ForkedWorkers, Workers

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    """Add a command. The docstring of ``run`` is its help, and ``run`` may return an exit status."""
    text = run.__doc__ or ""
    parser = commands.add_parser(name, help=text.splitlines()[0] if text else None, description=text)
    parser.set_defaults(run=run)
    return parser


def names(text: str) -> list[str]:
    """A comma-separated list."""
    return [name.strip() for name in text.split(",") if name.strip()]


def assignment(text: str) -> tuple[str, float]:
    """``NAME=VALUE``."""
    name, _, value = text.rpartition("=")
    if not name:
        raise ValueError(text)
    return name.strip(), float(value)


def add_repeated(
    parser: argparse._ActionsContainer, option: str, parse: Callable[[str], Any], metavar: str, text: str
) -> None:
    """An option that may be given several times. Its value is the list of what ``parse`` makes of each."""
    parser.add_argument(option, type=parse, action="append", default=[], metavar=metavar, help=text)


def add_channels(parser: argparse.ArgumentParser, *, required: bool) -> None:
    """The channels of a fit."""
    add = parser.add_argument
    add("--inputs", type=names, default=[], required=required, metavar="A,B", help="the commands")
    add("--outputs", type=names, default=[], required=required, metavar="C,D", help="the sensors to predict")
    add(
        "--health",
        type=names,
        default=[],
        metavar="E,F",
        help="logged health factors, for `track` to estimate",
    )


def add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--effort", choices=("quick", "normal", "thorough"), default="normal")
    parser.add_argument("--seed", type=int, default=0)


def add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--report", metavar="FILE.html", help="also write a report")


def add_workers(parser: argparse.ArgumentParser, *, cluster: bool = True) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="local cores to use (default: all)")
    if cluster:
        parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster instead")


def workers(arguments: argparse.Namespace, *, fork: bool = False) -> Workers:
    """With ``fork`` they start at once. `ForkedWorkers` says which commands may ask for that."""
    kind = ForkedWorkers if fork else Workers
    return kind(arguments.workers, scheduler=getattr(arguments, "scheduler", None))


def keywords(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that go unchanged to the API's keywords of the same names."""
    return {name: getattr(arguments, name) for name in names}


def print_json(value: Any) -> None:
    """Print strict JSON: a missing or infinite number becomes null."""
    print(json.dumps(_plain(value), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns, with numbers to four significant digits."""
    cells = [[f"{c:.4g}" if isinstance(c, float) else str(c) for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
