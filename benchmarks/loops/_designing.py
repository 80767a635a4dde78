"""`lumen-id design` as a user types it."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks._cost import command
from lumen_id import load_controller
from lumen_id.control import DesignedController
from lumen_id.datasets import Runs


def designed(logs: Runs, tables: Mapping[str, Mapping[str, list[float]]]) -> DesignedController:
    """The default controller, from these logs and a task file with these tables."""
    lines = [
        f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in table.items()) for name, table in tables.items()
    ]
    with TemporaryDirectory() as folder:
        logs.save(f"{folder}/logs.nc")
        Path(folder, "task.toml").write_text("\n".join(lines))
        command(f"design {folder}/logs.nc --task {folder}/task.toml --workers 1 --out {folder}/controller.nc")
        return load_controller(f"{folder}/controller.nc")
