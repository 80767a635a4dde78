"""Stored runs. The names here are those that other packages use to write them."""

from lumen_id.datasets._storage._write import UNFINISHED, PlainRun, as_path, plain_run, save_runs

__all__ = ["UNFINISHED", "PlainRun", "as_path", "plain_run", "save_runs"]
