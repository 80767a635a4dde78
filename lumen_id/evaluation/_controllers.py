"""From a controller's name to the way of making it."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from lumen_id._controllers import CONTROLLERS, ORACLE
from lumen_id._errors import LumenError
from lumen_id._files import kind_of
from lumen_id.control import Briefing, Controller, TrackingEnv
from lumen_id.evaluation._oracle import OracleMpc

Factory: TypeAlias = Callable[..., Any]
Choice: TypeAlias = str | Path | Factory
Choices: TypeAlias = Choice | Mapping[str, Choice] | Sequence[Choice | Mapping[str, Choice]]


def name_controllers(choices: Choices) -> dict[str, Choice]:
    """Each controller by its label. A name that leads nowhere is refused before anything is fitted."""
    named: dict[str, Choice] = {}
    for entry in choices if isinstance(choices, Sequence) and not isinstance(choices, str) else [choices]:
        if not isinstance(entry, Mapping):
            entry = {
                str(entry) if isinstance(entry, str | Path) else getattr(entry, "__name__", "own"): entry
            }
        for label, choice in entry.items():
            if label in named:
                raise LumenError(
                    f"The controller '{label}' is listed twice. List each once, or give it a label."
                )
            if choice != ORACLE:
                _factory(choice)
            named[label] = choice
    if not named:
        raise LumenError("Name at least one controller.")
    return named


def make_controller(choice: Choice, briefing: Briefing, env: Any) -> Controller:
    """A new controller. Only the oracle is given ``env``."""
    if choice == ORACLE:
        if not isinstance(env, TrackingEnv):
            raise LumenError(
                f"{ORACLE} needs the plant's true model, which only a TrackingEnv has. Leave it out."
            )
        return OracleMpc(env, briefing.task, settings=briefing.knowledge.oracle_settings)
    factory = _factory(choice)
    controller = factory(briefing) if inspect.signature(factory).parameters else factory()
    if not callable(getattr(controller, "step", None)):
        raise LumenError(
            f"'{choice}' gives no controller: it needs a method step(measurements, setpoint, context)."
        )
    return controller


def _factory(choice: Choice) -> Factory:
    if isinstance(choice, str) and choice in CONTROLLERS:
        return pkgutil.resolve_name(CONTROLLERS[choice])
    if isinstance(choice, str | Path) and Path(choice).is_file():
        from lumen_id.control.internal import policy_controller, stored_controller

        return partial(stored_controller if kind_of(choice) == "controller" else policy_controller, choice)
    found: Any = choice
    if isinstance(choice, str) and ":" in choice:
        try:
            found = pkgutil.resolve_name(choice)
        except (ImportError, AttributeError, ValueError) as error:
            raise LumenError(
                f"Cannot load the controller '{choice}': {error}. Write it as module:Class."
            ) from error
    if not callable(found):
        raise LumenError(
            f"Unknown controller {choice!r}. Choose from {', '.join(CONTROLLERS)}, {ORACLE}, the path of a "
            "saved controller or policy, module:Class, or a function that makes a controller from a briefing."
        )
    return found
