"""`lumen-id design` as a user types it."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from benchmarks._cost import command
from lumen_id import load_controller
from lumen_id.control import DesignedController
from lumen_id.datasets import Runs
from lumen_id.models import Model


def designed(
    logs: Runs, tables: Mapping[str, Any], kind: str = "adaptive-mpc", model: Model | None = None
) -> DesignedController:
    """With defaults, from these logs and a task file with these tables. A ``model`` saves the fit."""
    with TemporaryDirectory() as folder:
        logs.save(f"{folder}/logs.nc")
        Path(folder, "task.toml").write_text(tomli_w.dumps(tables))
        options = f"--task {folder}/task.toml --controller {kind} --workers 1 --out {folder}/controller.nc"
        if model is not None:
            model.save(f"{folder}/model.nc")
            options += f" --model {folder}/model.nc"
        command(f"design {folder}/logs.nc {options}")
        return load_controller(f"{folder}/controller.nc")
