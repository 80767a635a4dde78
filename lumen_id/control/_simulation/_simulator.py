"""A batch of episodes in progress, with their logs. Environments and campaigns both run on it."""

from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError, check_choice
from lumen_id.control._simulation._episode import Episode, Scenario, sample_times
from lumen_id.control._simulation._stepping import Plant
from lumen_id.datasets import make_run

MAX_BYTES = 2**32
_DIVERGED = 1e3  # in units of an output's scale


class Simulator:
    """Room for ``size`` episodes of a scenario. `load` puts one in a place."""

    def __init__(self, scenario: Scenario, size: int) -> None:
        self.scenario, task, ports = scenario, scenario.task, scenario.ports
        outputs = ports.outputs.names
        if task.command_names != ports.commands.names:
            raise LumenError(
                f"The task commands {', '.join(task.command_names)}, but the model takes "
                f"{', '.join(ports.commands.names)}. List the model's commands, in its order."
            )
        for name in (*task.tracked, *(limit.name for limit in task.enforced), task.minimise or outputs[0]):
            check_choice("model output", name, outputs)
        self.limits = [limit for limit in task.limits if limit.name in outputs]
        self.time = sample_times(task, ports.dt)
        if not 0 < 48 * size * len(self.time) * (len(outputs) + len(ports.inputs)) < MAX_BYTES:
            raise LumenError(
                f"Cannot hold {size} episodes of {task.duration:g} s at once: the limit is 1 to about "
                f"{MAX_BYTES // 2**30} GiB of them. Use fewer or shorter episodes."
            )
        self.size = size
        self.plant: Plant
        self.episodes: dict[int, Episode] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The model's code has another address in another process."""
        self.__dict__.update(state)
        if self.episodes:
            self.plant = self.plant._replace(address=self.episodes[0].model.kernel.address)
            self.fields = tuple(self.plant)

    def load(self, place: int, episode: Episode) -> None:
        """Put an episode at its start. Its first sample is observed by whatever runs it."""
        if not self.episodes:
            self.plant = self._allocate(episode)
        plant, lags = self.plant, episode.taps.shape[1]
        if lags > plant.taps.shape[2]:
            taps = np.pad(plant.taps, ((0, 0), (0, 0), (0, lags - plant.taps.shape[2])))
            self.plant = plant = plant._replace(taps=taps)
        self.fields = tuple(plant)  # numba types a plain tuple many times faster than a named one
        plant.taps[place, :, :lags] = episode.taps
        used = episode.taps != 0
        plant.spans[place] = used.argmax(axis=1), lags - used[:, ::-1].argmax(axis=1)
        plant.parameters[place] = episode.model.kernel.parameters
        plant.delays[place] = episode.model.ports.delays[: len(episode.commands)]
        plant.states[0, place], plant.initial[place] = episode.state, episode.commands
        plant.stuck[place] = episode.stuck
        for name in ("references", "conditions", "gain", "offset"):
            getattr(plant, name)[:, place] = getattr(episode, name)
        self.episodes[place] = episode

    def _allocate(self, episode: Episode) -> Plant:
        task, ports, kernel = self.scenario.task, self.scenario.ports, episode.model.kernel
        outputs, count, sensors = ports.outputs.names, len(task.commands), len(self.scenario.sensors)
        reach = _DIVERGED * ports.outputs.array("scale")
        red_lines = ports.outputs.array("nominal")[:, None] + np.column_stack([-reach, reach])
        for limit in task.shutdown:
            if limit.name in outputs:
                line = red_lines[outputs.index(limit.name)]
                line[:] = max(line[0], limit.low), min(line[1], limit.high)
        watched = (*task.tracked, *(limit.name for limit in self.limits))
        limits = [(limit.low, limit.high, limit.penalty * limit.enforced) for limit in self.limits]
        widths = {
            **{"references": len(task.tracked), "conditions": len(ports.health), "states": kernel.n_states},
            **{"gain": sensors, "offset": sensors, "readings": sensors},
            **{"applied": count, "truth": len(outputs)},
        }
        return Plant(
            address=kernel.address,
            layout=kernel.layout,
            readout=kernel.layout if episode.readout is None else episode.readout,
            parameters=np.zeros((self.size, len(kernel.parameters))),
            delays=np.zeros((self.size, count), np.int64),
            taps=np.zeros((self.size, *episode.taps.shape)),
            spans=np.zeros((self.size, 2, sensors), np.int64),
            stuck=np.zeros((self.size, count), np.int64),
            initial=np.zeros((self.size, count)),
            bounds=np.array([task.low, task.high]),
            watched=np.array([outputs.index(name) for name in watched], np.int64),
            limits=np.array(limits, np.float64).reshape(-1, 3),
            red_lines=red_lines,
            z=np.zeros(kernel.n_states + kernel.n_inputs),
            out=np.zeros(kernel.n_states + kernel.n_outputs),
            work=np.zeros(kernel.work_size),
            **{name: np.zeros((len(self.time), self.size, width)) for name, width in widths.items()},
        )

    def state(self, place: int, sample: int) -> np.ndarray:
        """The delay-augmented state of the episode's model."""
        plant, ports = self.plant, self.episodes[place].model.ports
        lines = [plant.states[sample, place]]
        for i, channel in enumerate(ports.commands):
            rows = np.minimum(sample - 1 - np.arange(channel.delay), plant.stuck[place, i] - 1)
            lines.append(np.where(rows < 0, plant.initial[place, i], plant.applied[rows.clip(0), place, i]))
        for j, channel in enumerate(ports.outputs):
            lines.append(plant.truth[np.maximum(sample - 1 - np.arange(channel.delay), 0), place, j])
        return np.concatenate(lines)

    def within_limits(self, place: int, samples: slice) -> bool:
        """Whether the enforced limits hold at these samples."""
        columns = self.plant.watched[len(self.scenario.task.tracked) :]
        values, (low, high, _) = self.plant.truth[samples, place][:, columns], self.plant.limits.T
        return bool(((low <= values) & (values <= high))[:, [limit.enforced for limit in self.limits]].all())

    def to_run(
        self, place: int, last: int, *, name: str, references: bool = True, health: list[str] | None = None
    ) -> xr.Dataset:
        """The episode up to sample ``last``, whose command repeats the one before.

        ``health`` names the health inputs to log, and the default is all.
        """
        plant, episode, ports, rows = self.plant, self.episodes[place], self.scenario.ports, slice(last + 1)
        commands = plant.applied[rows, place].copy()
        commands[last] = commands[last - 1] if last else plant.initial[place]
        tracked = [ports.outputs[j] for j in plant.watched[: len(self.scenario.task.tracked)]]
        groups = (
            ("command", ports.commands, "", commands),
            ("sensor", self.scenario.sensors, "", plant.readings[rows, place]),
            ("reference", tracked if references else (), "_ref", plant.references[rows, place]),
            ("truth", ports.outputs, "_true", plant.truth[rows, place]),
            ("truth", ports.health, "", plant.conditions[rows, place]),
        )
        channels, columns = {}, []
        for role, group, suffix, table in groups:
            for column, channel in enumerate(group):
                if health is None or group is not ports.health or channel.name in health:
                    channels[channel.name + suffix] = table[:, column].copy()
                    columns.append((channel.name + suffix, channel.unit, role))
        starts, labels = episode.labels()
        channels["fault"] = np.array(labels)[np.searchsorted(starts, np.arange(last + 1), "right") - 1]
        final = plant.truth[last, place]
        metadata = episode.metadata | {
            "faults": [asdict(fault) for fault in episode.faults],
            **({"fault_size": episode.faults[0].size} if episode.faults else {}),
            "shutdown": not ((plant.red_lines[:, 0] <= final) & (final <= plant.red_lines[:, 1])).all(),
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
