"""The entry point. Command modules import the API inside their handlers, so that ``--help`` is instant."""

import argparse
import logging
import sys
from collections.abc import Sequence

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.cli import _analyse, _control, _data, _demo, _diagnose, _engine, _export, _fit, _life, _policy


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lumen-id",
        description="System identification and fault diagnosis: from test logs to models, health and faults.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (_demo, _data, _engine, _fit, _analyse, _diagnose, _life, _policy, _control, _export):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return arguments.run(arguments) or 0
    except LumenError as error:
        print(f"lumen-id: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lumen-id: interrupted. Existing files are unchanged.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
