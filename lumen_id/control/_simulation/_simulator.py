"""A batch of episodes in progress, with their logs. Environments and campaigns both run on it."""

from dataclasses import asdict
from functools import lru_cache

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError, check_choice
from lumen_id.control._simulation._episode import Episode, Scenario
from lumen_id.control._simulation._stepping import Plant
from lumen_id.control._task._response import check_task
from lumen_id.datasets import make_run

MAX_BYTES = 2**32
_BYTES_PER_VALUE = 48  # in the tables, the logs and the episodes themselves


class Simulator:
    """Room for ``size`` episodes of a scenario. `load` puts one in a place."""

    def __init__(self, scenario: Scenario, size: int) -> None:
        self.scenario, task, ports = scenario, scenario.task, scenario.ports
        outputs = ports.outputs.names
        check_task(ports, task)
        for name in (*(limit.name for limit in task.enforced), task.minimise or outputs[0]):
            check_choice("model output", name, outputs)
        self.time = task.sample_times(ports.dt)
        if not 0 < _BYTES_PER_VALUE * size * len(self.time) * (len(outputs) + len(ports.inputs)) < MAX_BYTES:
            raise LumenError(
                f"Cannot hold {size} episodes of {task.duration:g} s at once: the limit is 1 to about "
                f"{MAX_BYTES // 2**30} GiB of them. Use fewer or shorter episodes."
            )
        self.size = size
        self.plant: Plant
        self.episodes: dict[int, Episode] = {}

    def load(self, place: int, episode: Episode) -> None:
        """Put an episode at its first sample."""
        plant = self.plant if self.episodes else Plant(self.scenario, episode, self.size)
        self.plant, self.episodes[place] = plant.loaded(place, episode), episode

    def state(self, place: int, sample: int) -> np.ndarray:
        """The delay-augmented state of the episode's model."""
        plant, episode = self.plant, self.episodes[place]
        lines, ports = [plant.states[sample, place]], episode.model.ports
        for i, channel in enumerate(ports.commands):
            rows = np.minimum(sample - 1 - np.arange(channel.delay), plant.scripts.stuck[place, i] - 1)
            lines.append(np.where(rows < 0, episode.commands[i], plant.applied[rows.clip(0), place, i]))
        for j, channel in enumerate(ports.outputs):
            lines.append(plant.truth[np.maximum(sample - 1 - np.arange(channel.delay), 0), place, j])
        return np.concatenate(lines)

    def within_limits(self, place: int, samples: slice) -> bool:
        """Whether the enforced limits hold at these samples."""
        truth = dict(zip(self.scenario.ports.outputs.names, self.plant.truth[samples, place].T, strict=True))
        return all((limit.margin(truth[limit.name]) >= 0).all() for limit in self.scenario.task.enforced)

    def to_run(
        self, place: int, last: int, *, name: str, references: bool = True, health: list[str] | None = None
    ) -> xr.Dataset:
        """The episode up to its ``last`` sample so far, whose command repeats the one before.

        ``health`` names the health inputs to log, and the default is all.
        """
        plant, episode, ports, rows = self.plant, self.episodes[place], self.scenario.ports, slice(last + 1)
        commands = plant.applied[rows, place].copy()
        commands[last] = commands[last - 1] if last else episode.commands
        tracked = [ports.outputs[j] for j in self.scenario.task.tracked_among(ports.outputs.names)]
        groups = (
            ("command", ports.commands, "", commands),
            ("sensor", self.scenario.sensors, "", plant.readings[rows, place]),
            ("reference", tracked if references else (), "_ref", plant.scripts.references[rows, place]),
            ("truth", ports.outputs, "_true", plant.truth[rows, place]),
            ("truth", ports.health, "", plant.scripts.conditions[rows, place]),
        )
        channels, columns = {}, []
        for role, group, suffix, table in groups:
            for column, channel in enumerate(group):
                if health is None or group is not ports.health or channel.name in health:
                    channels[channel.name + suffix] = table[:, column].copy()
                    columns.append((channel.name + suffix, channel.unit, role))
        starts, labels = episode.labels()
        channels["fault"] = np.array(labels)[np.searchsorted(starts, np.arange(last + 1), "right") - 1]
        metadata = episode.metadata | {
            "faults": [asdict(fault) for fault in episode.faults],
            **({"fault_size": episode.faults[0].size} if episode.faults else {}),
            "shutdown": bool(plant.tripped[place]),
        }
        run = _blank_run(last + 1, ports.dt, (*columns, ("fault", "", "label"))).copy(data=channels)
        run.attrs = run.attrs | {"name": name} | metadata
        return run


@lru_cache(8)
def _blank_run(samples: int, dt: float, columns: tuple[tuple[str, str, str], ...]) -> xr.Dataset:
    """A run with these names, units and roles. Filling a copy is several times faster than making a run."""
    return make_run(
        dt * np.arange(samples),
        {name: np.broadcast_to(0.0, samples) for name, _, _ in columns},
        units={name: unit for name, unit, _ in columns},
        roles={name: role for name, _, role in columns},
    )
