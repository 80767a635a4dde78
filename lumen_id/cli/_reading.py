"""The DATA argument and the read options, which every command that takes logs shares."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lumen_id.datasets import Runs


def add_data(parser: argparse.ArgumentParser, many: bool = True) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+" if many else None, help="a log, folder or runs file"
    )


def read_data(arguments: argparse.Namespace, *, skip_bad: bool = False) -> "Runs":
    from lumen_id.datasets import read

    return read(arguments.data)


def exit_status(runs: "Runs") -> int:
    return 0
