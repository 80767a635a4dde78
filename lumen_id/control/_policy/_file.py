"""Opening policy files, whose layout docs/rl.md gives."""

import io
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lumen_id._files import PathLike, embedded, load_arrays, reading
from lumen_id.control._briefing import Briefing
from lumen_id.control._interface._controller import Controller
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._policy._observation import PolicyDesign
from lumen_id.control._policy._policy import PART_FORMATS, POLICY_FORMAT, Actor, Policy
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._task import Command, Limit, Task
from lumen_id.diagnosis import Capability, Diagnoser
from lumen_id.models import Channel, Channels
from lumen_id.models.internal import unpack_model


def load_policy(path: PathLike) -> Policy:
    """Open a policy file. It needs neither torch nor stable-baselines3."""
    header, arrays = load_arrays(path, "policy", POLICY_FORMAT)

    def part(name: str, unpack: Callable[..., Any]) -> Any:
        if name in arrays:  # format 1 holds the bytes of the part's own file
            return unpack(*load_arrays(path, name, PART_FORMATS[name], io.BytesIO(arrays[name].tobytes())))
        return unpack(*embedded((header, arrays), name, PART_FORMATS[name])) if name in header else None

    with reading(path, "policy"):
        diagnoser, stored, gains = part("diagnoser", Diagnoser.unpack), header["actor"], header["gains"]
        layers = tuple(arrays[f"layer_{index}"] for index in range(stored["layers"]))
        policy = Policy(
            actor=Actor(layers, stored["activation"], stored["squash"]),
            design=PolicyDesign(**header["design"]),
            task=Task(
                commands=tuple(Command(**command) for command in header["commands"]),
                tracked=tuple(header["tracked"]),
                references=RandomReferences(*header["setpoints"]),
                limits=tuple(Limit(**limit) for limit in header["limits"]),
            ),
            sensors=Channels(Channel(**channel) for channel in header["sensors"]),
            dt=header["dt"],
            model=diagnoser.model if diagnoser else part("model", unpack_model),
            diagnoser=diagnoser,
            gains=gains and PIGains.from_json(gains),
            capability=part("capability", Capability.unpack),
            summary=header["summary"],
        )
        _check(policy)
        return policy


def _check(policy: Policy) -> None:
    layers = policy.actor.layers
    if policy.design.context and policy.model is None:
        raise ValueError("it has no model to give its context")
    if policy.model is not None and policy.model.ports.outputs.names != policy.sensors.names:
        raise ValueError("its sensors are not those of its model")
    if (
        policy.actor.activation not in ("tanh", "relu")
        or len(layers[0]) != policy.interface().width + 1
        or any(first.shape[1] + 1 != len(second) for first, second in pairwise(layers))
        or layers[-1].shape[1] != len(policy.task.commands)
        or not all(np.isfinite(layer).all() for layer in layers)
    ):
        raise ValueError("its network does not fit its observations and commands")


def policy_controller(path: PathLike, briefing: Briefing) -> Controller:
    """The supervised controller of a policy file, checked against the plant that it is to run on."""
    file = Path(path).resolve()
    policy = _load_once(file, file.stat().st_mtime_ns)
    briefing.check_suits(
        f"The policy {path} was trained", policy.task, policy.dt, policy.sensors, bounds=True
    )
    return policy.controller()


@lru_cache(8)
def _load_once(path: Path, changed: int) -> Policy:
    return load_policy(path)
