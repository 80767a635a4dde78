"""Policy files: a JSON header and numeric arrays. docs/rl.md gives the layout.

The model or diagnoser, and the capability, are embedded as whole files, so each keeps its own format version.
"""

from collections.abc import Callable
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, load_arrays, reading, save_arrays
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._policy._observation import PolicyDesign
from lumen_id.control._policy._policy import Actor, Policy
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._task import Command, Limit, Task
from lumen_id.diagnosis import load_capability, load_diagnoser
from lumen_id.models import Channel, Channels, load_model

POLICY_FORMAT = 1


def save_policy(policy: Policy, path: PathLike) -> None:
    task, actor = policy.task, policy.actor
    header: dict[str, Any] = {
        "design": asdict(policy.design),
        "dt": policy.dt,
        "sensors": [asdict(channel) for channel in policy.sensors],
        "commands": [asdict(command) for command in task.commands],
        "tracked": task.tracked,
        "setpoints": np.array([task.references.low, task.references.high], np.float64).tolist(),
        "limits": [asdict(limit) for limit in task.limits],
        "actor": {"layers": len(actor.layers), "activation": actor.activation, "squash": actor.squash},
        "gains": policy.gains and asdict(policy.gains),
        "summary": policy.summary,
    }
    arrays = {f"layer_{index}": layer for index, layer in enumerate(actor.layers)}
    parts = {"diagnoser": policy.diagnoser} if policy.diagnoser else {"model": policy.model}
    for name, part in (parts | {"capability": policy.capability}).items():
        if part is not None:
            with TemporaryDirectory() as folder:
                part.save(file := Path(folder, name))
                arrays[name] = np.fromfile(file, np.uint8)
    save_arrays(path, "policy", POLICY_FORMAT, header, arrays)


def load_policy(path: PathLike) -> Policy:
    """Open a policy file. It needs neither torch nor stable-baselines3."""
    header, arrays = load_arrays(path, "policy", POLICY_FORMAT)

    def part(name: str, load: Callable[[Path], Any]) -> Any:
        if name not in arrays:
            return None
        with TemporaryDirectory() as folder:
            arrays[name].tofile(file := Path(folder, name))
            try:
                return load(file)
            except LumenError as error:
                raise LumenError(str(error).replace(str(file), f"The {name} in {path}")) from error

    with reading(path, "policy"):
        diagnoser, stored, gains = part("diagnoser", load_diagnoser), header["actor"], header["gains"]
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
            model=diagnoser.model if diagnoser else part("model", load_model),
            diagnoser=diagnoser,
            gains=gains and PIGains.from_json(gains),
            capability=part("capability", load_capability),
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
