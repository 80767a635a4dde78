"""Environments of their own, for peers whose dependencies exclude ours."""

import os
import subprocess
import venv

import platformdirs


def interpreter(name: str, requirements: str) -> str:
    """The interpreter that the variable NAME_PYTHON gives, or else one made with pip in the user's cache."""
    if given := os.environ.get(f"{name.upper().replace('-', '_')}_PYTHON"):
        return given
    folder = platformdirs.user_cache_path("lumen_id") / name
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements.split()], check=True)
    return python
