"""The entry point. Commands reach the API through its lazy packages, so that ``--help`` is instant."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lumen_id._errors import LumenError
from lumen_id._files import check_writable, discard_unfinished
from lumen_id._progress import above_bars, log
from lumen_id.cli import (
    _analyse,
    _completion,
    _control,
    _data,
    _demo,
    _design,
    _diagnose,
    _dynamics,
    _engine,
    _export,
    _fit,
    _life,
    _policy,
    _review,
    _watch,
)

_INPUTS = (
    "data",
    "model",
    "diagnoser",
    "map",
    "recipe",
    "fleet",
    "fmu",
    "baseline",
    "limits",
    "prediction",
    "task",
)
_OUTPUTS = ("out", "report", "plot", "history", "draft_map")
_OBJECTS_PER_COLLECTION = 100_000
_INTERRUPTED = "lumen-id: interrupted. No file was left half written."


class _Notices(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with above_bars():
            super().emit(record)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lumen-id",
        description="System identification and fault diagnosis: from test logs to models, health and faults.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        _demo,
        _data,
        _engine,
        _fit,
        _analyse,
        _dynamics,
        _review,
        _diagnose,
        _watch,
        _life,
        _design,
        _policy,
        _control,
        _export,
    ):
        module.register(commands)
    _completion.register(commands, parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Without ``argv`` it takes charge of the process."""
    if argv is None:
        _handle_signals()
        _collect_less()
    handler, level = _Notices(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return _run(argv)
    except MemoryError:
        log.error("lumen-id: out of memory. Split the data into shorter runs, or use fewer --workers.")
    except BrokenPipeError:
        return 141
    except (LumenError, OSError) as error:
        log.error("lumen-id: %s", error)
    except KeyboardInterrupt:
        log.error(_INTERRUPTED)
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 1


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        _check_outputs(arguments)
        return arguments.run(arguments) or 0
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Python would try to flush again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before any work, refuse an output that cannot be written, or that would replace another argument."""

    def paths(options: Sequence[str]) -> list[str]:
        values = (getattr(arguments, option, None) or [] for option in options)
        return [path for value in values for path in ([value] if isinstance(value, str) else value)]

    taken = {os.path.realpath(path) for path in paths(_INPUTS) if Path(path).is_file()}
    folders = {Path(path).resolve() for path in paths(["data", "baseline"])}
    for path in paths(_OUTPUTS):
        target = Path(path)
        a_log = target.suffix.lower() in (".csv", ".nc") and target.parent.resolve() in folders
        if os.path.realpath(path) in taken or (a_log and target.is_file()):
            raise LumenError(
                f"This command already uses {path}, and would overwrite it. Choose another name."
            )
        taken.add(os.path.realpath(path))
        if target.suffix and not target.is_dir():
            check_writable(path)


def _collect_less() -> None:
    """Imports make many objects and no garbage. Searching them takes a third of a short command, with its exit."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)


def _handle_signals() -> None:
    """End at once on Ctrl-C or a polite kill.

    An exception would not do: compilers and HDF5 swallow or mangle one, and Python would wait for threads.
    """

    def stop(number: int, _: object) -> None:
        discard_unfinished()
        with suppress(OSError):
            os.write(2, f"{_INTERRUPTED}\n".encode())
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process survives its own signal

    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    # The process that then frees the workers' locks inherits this, and does so quietly.
    sys.warnoptions.append("ignore:resource_tracker")
