"""The errors that a user can act on."""

import importlib
from collections.abc import Collection
from types import ModuleType


class LumenError(ValueError):
    """Input that cannot be used. The message names the file, run or channel, and the remedy."""


class DivergenceError(LumenError):
    """A simulation left every plausible range. The message names the run, time and channel."""


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    """Refuse an option that is not one of ``choices``."""
    if value not in choices:
        raise LumenError(f"Unknown {what} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise LumenError(
            f"This needs {module}, which is not installed. "
            f'In the lumen_id folder, run: pip install ".[{extra}]"'
        ) from error
