"""The ``lumen-id`` program. This package parses arguments and prints; the work is done by the API."""

from lumen_id.cli._main import main

__all__ = ["main"]
