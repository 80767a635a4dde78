"""Seeded random plants with two commands, whose equations no fitted model shares.

Each command moves a valve with a dead time, a lag and a speed limit. Four states, of which the last is slow,
are driven by products of powers of the valves and of each other (an S-system). Two outputs are tracked. Up to
five further sensors, and in every other plant the valves' positions, are logged too. Each state has an
efficiency, which wanders a little at all times, and which ageing and faults lower.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
from scipy.signal import lfilter

from lumen_id.control import Command, Episode, Fault, ModelScenario, RandomReferences, Task
from lumen_id.datasets import Runs, make_run
from lumen_id.models import Channel, Channels, GreyBox

RUNS, SAMPLES = 6, 1000  # of the logs
LOGGED, BOUNDS = (0.55, 1.45), (0.3, 1.8)  # of a valve's opening, over its nominal one
SITUATIONS = ("nominal", "shifted", "ageing", "component", "sensor", "stuck", "margins")
_STATES, _OUTPUTS = 4, 7
_SIZES = {"valves": (2, 4), "drives": (_STATES, 6), "states": (_STATES, 2), "outputs": (_OUTPUTS, 7)}
_UNITS = ((0.0, 0.4), (0.0, 50.0), (-2.0, 2.0))  # a command is a + b times the opening
_DISTURBANCE, _DISTURBANCE_SAMPLES = 0.002, 150


def _step(x: np.ndarray, u: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    valves, drives = p[:8].reshape(2, 4), p[8:32].reshape(4, 6)
    states, outputs = p[32:40].reshape(4, 2), p[40:89].reshape(7, 7)
    logs, following, y = np.log(np.maximum(x, 1e-3)), x.copy(), np.empty(9)
    for i in range(2):
        zero, unit, lag, speed = valves[i]
        following[i] += speed * np.tanh(((u[i] - zero) / unit - x[i]) / lag / speed)
        y[7 + i] = zero + unit * x[i]
    for i in range(4):
        drive = u[2 + i] * np.exp(np.sum(drives[i] * logs))
        following[2 + i] += (drive - abs(x[2 + i]) ** states[i, 1]) / states[i, 0] / states[i, 1]
    for j in range(7):
        y[j] = outputs[j, 6] * np.exp(np.sum(outputs[j, :6] * logs))
    return following, y


@cache
def _template() -> GreyBox:
    count = sum(rows * columns for rows, columns in _SIZES.values())
    return GreyBox(
        _step,
        dt=1.0,
        inputs=["a", "b"],
        outputs=[f"y{j}" for j in range(_OUTPUTS)] + ["position_a", "position_b"],
        health=[Channel(name=f"efficiency_{i}", nominal=1.0, scale=0.05) for i in range(_STATES)],
        parameters={f"p{i}": 1.0 for i in range(count)},
        state=np.ones(2 + _STATES),
        state_scale=0.2,
    )


def _wander(random: np.random.Generator, samples: int) -> np.ndarray:
    pole = np.exp(-1 / _DISTURBANCE_SAMPLES)
    noise = random.standard_normal((samples, _STATES))
    return _DISTURBANCE * lfilter([np.sqrt(1 - pole**2)], [1, -pole], noise, axis=0)


class Plant:
    """The plant of one seed. ``task`` is what its user would write in a task file."""

    def __init__(self, seed: int) -> None:
        self.seed, random = seed, np.random.default_rng([seed, 0])
        self.dt, self.pace = random.choice([0.05, 0.05, 0.1, 2.0]), np.exp(random.uniform(1.4, 2.5))
        while not self._draw(random):
            pass
        self.delays = np.r_[random.integers(0, 3, 2), random.integers(0, 5, _OUTPUTS), 0, 0]
        self.noise = np.r_[np.exp(random.uniform(np.log(0.001), np.log(0.01), _OUTPUTS)), 0.002, 0.002]
        self.noise[1] = np.exp(random.uniform(np.log(0.003), np.log(0.03)))
        self.model = self._model(self.parts, self.delays)
        names = self.model.ports.outputs.names
        self.sensors = names[: 2 + seed % 6] + names[_OUTPUTS:] * (seed // 2 % 2)
        bounds = self._commands(np.transpose([BOUNDS, BOUNDS])).T.tolist()
        ranges = (self.parts["outputs"][:2, 6:] * (1 + np.outer(self._reach, [-1, 1]))).tolist()
        self.task = {
            "commands": dict(zip("ab", bounds, strict=True)),
            "track": dict(zip(names, ranges, strict=False)),
        }

    def _draw(self, random: np.random.Generator) -> bool:
        """Draw the equations, and say whether they are stable and let the commands set both outputs."""
        drives, outputs = np.zeros(_SIZES["drives"]), np.zeros(_SIZES["outputs"])
        drives[:2, :2] = np.diag(random.uniform(0.7, 1.4, 2)) + random.uniform(-0.4, 0.4, (2, 2)) * (
            1 - np.eye(2)
        )
        drives[:, 2:] = random.uniform(-0.5, 0.5, (4, 4)) * (1 - np.eye(4))
        drives[2:, 2:4] = random.uniform(-1, 1, (2, 2))
        powers, lags = random.uniform(1, 2, 4), self.pace * random.uniform(0.6, 1.5, 4) * [1, 1, 0.7, 5]
        outputs[:, 2:6] = (
            random.uniform(-1, 1, (_OUTPUTS, 4)) * (random.random((_OUTPUTS, 4)) < 0.6) * [1, 1, 1, 0.5]
        )
        outputs[:, 6] = 10 ** random.uniform(0, 3, _OUTPUTS)
        units, speeds = _UNITS[self.seed % 5 % 3], random.uniform(0.1, 0.5, 2)
        valves = np.c_[[units, units], random.uniform(1.2, 3, 2), speeds]
        self.parts = {"valves": valves, "drives": drives, "states": np.c_[lags, powers], "outputs": outputs}
        matrix = drives[:, 2:] - np.diag(powers)
        gains = -outputs[:, 2:6] @ np.linalg.solve(matrix, drives[:, :2])
        sizes = np.linalg.norm(gains, axis=1)
        slowest = np.linalg.eigvals(matrix / (lags * powers)[:, None]).real.max()
        if slowest > -0.5 / lags[3] or not 0.15 < sizes.min() <= sizes.max() < 1.5:
            return False
        directions = gains[:2] / sizes[:2, None]
        if np.linalg.cond(directions) > 4:
            return False
        self._reach = 0.22 * sizes[:2] / np.abs(np.linalg.inv(directions)).sum(axis=1).max()
        quick = outputs[:2, 2:5] @ np.linalg.solve(-matrix[:3, :3], drives[:3, :2])
        return self._reach.min() > 0.04 and np.linalg.det(quick) / np.linalg.det(gains[:2]) > 0.4

    def _commands(self, openings: np.ndarray) -> np.ndarray:
        return self.parts["valves"][:, 0] + self.parts["valves"][:, 1] * openings

    def _model(self, parts: dict[str, np.ndarray], delays: np.ndarray) -> GreyBox:
        values = np.concatenate([part.ravel() for part in parts.values()])
        model = _template().with_parameters({f"p{i}": value for i, value in enumerate(values)})
        units = self.parts["valves"][:, 1]
        sizes = np.r_[units, self.parts["outputs"][:, 6], units]
        nominal = np.r_[self._commands(np.ones(2)), self.parts["outputs"][:, 6], self._commands(np.ones(2))]
        noise = np.r_[0, 0, self.noise] * sizes
        channels = [
            replace(channel, delay=int(delays[k]), nominal=nominal[k], scale=0.2 * sizes[k], noise=noise[k])
            for k, channel in enumerate((*model.ports.commands, *model.ports.outputs))
        ]
        groups = {"commands": Channels(channels[:2]), "outputs": Channels(channels[2:])}
        return model.replace(ports=replace(model.ports, dt=float(self.dt), **groups))

    def logs(self) -> Runs:
        """Open-loop runs of random steps, with noise."""
        runs, outputs = [], self.model.ports.outputs
        for number in range(RUNS):
            random = np.random.default_rng([self.seed, 1, number])
            holds = np.ceil(self.pace * np.exp(random.uniform(-0.7, 2.3, (2, SAMPLES)))).astype(int)
            openings = [np.repeat(random.uniform(*LOGGED, SAMPLES), own)[:SAMPLES] for own in holds]
            commands = self._commands(np.transpose(openings))
            readings = self.model.simulate(np.c_[commands, 1 + _wander(random, SAMPLES)])
            readings += outputs.array("noise") * random.standard_normal(readings.shape)
            channels = dict(zip(["a", "b", *outputs.names], np.c_[commands, readings].T, strict=True))
            kept = {name: channels[name] for name in ("a", "b", *self.sensors)}
            runs.append(make_run(self.dt * np.arange(SAMPLES), kept, name=f"run_{number}"))
        return Runs(runs)

    def shifted(self, seed: int) -> GreyBox:
        """With other lags, powers and gains, and a sample more of dead time."""
        random, parts = (
            np.random.default_rng([self.seed, 2, seed]),
            {n: p.copy() for n, p in self.parts.items()},
        )
        for values, share in (
            (parts["valves"][:, 2:], 0.15),
            (parts["drives"], 0.1),
            (parts["states"][:, 0], 0.15),
            (parts["outputs"][:, 6], 0.015),
        ):
            values *= 1 + share * random.uniform(-1, 1, values.shape)
        return self._model(parts, self.delays + (np.arange(len(self.delays)) < 2))

    def at_margins(self) -> GreyBox:
        """With 30 % more gain about the nominal openings, and at least 100 ms more dead time."""
        valves = self.parts["valves"].copy()
        valves[:, 0], valves[:, 1] = valves[:, 0] + valves[:, 1] * (1 - 1 / 1.3), valves[:, 1] / 1.3
        later = int(np.ceil(0.1 / self.dt - 1e-6)) * (np.arange(len(self.delays)) < 2)
        return self._model(self.parts | {"valves": valves}, self.delays + later)

    def scenario(self, situation: str) -> "Scenario":
        pace = self.dt * self.pace
        low, high = np.transpose(list(self.task["track"].values()))
        task = Task(
            commands=tuple(Command(name, *ends) for name, ends in self.task["commands"].items()),
            tracked=tuple(self.task["track"]),
            references=RandomReferences(low, high, hold=(7 * pace, 16 * pace), ramp=(3 * pace, 14 * pace)),
            duration=self.dt * round(80 * self.pace),
        )
        return Scenario(self, task, situation)


@dataclass(frozen=True, eq=False)
class Scenario:
    """Episodes in one of the `SITUATIONS`. A fault begins in the middle third, and its place goes by the seed."""

    plant: Plant
    task: Task
    situation: str
    flag = False
    ports = property(lambda self: self.plant.model.ports)
    sensors = property(lambda self: self.plant.model.ports.outputs)

    def draw(self, seed: int, faults: object = None) -> Episode:
        return self._episode(seed)

    @lru_cache(16)  # noqa: B019  (the PI's tuning draws the same ones again and again)
    def _episode(self, seed: int) -> Episode:
        random, which = np.random.default_rng([self.plant.seed, 3, seed]), seed % 2
        onset = self.task.duration * random.uniform(1 / 3, 2 / 3)
        options: dict[str, dict] = {
            "shifted": {"health": {f"efficiency_{i}": (0.95, 1.05) for i in range(_STATES)}},
            "ageing": {"ageing": {f"efficiency_{i}": (-0.12, -0.06 * (i < 2)) for i in range(3)}},
            "component": {"faults": Fault(f"efficiency_{which}", -0.15, onset)},
            "sensor": {"faults": Fault(f"sensor_y{which}", random.choice([-0.1, 0.1]), onset)},
            "stuck": {"faults": Fault(f"stuck_{'ab'[which]}", onset=onset)},
        }
        model = self.plant.shifted(seed) if self.situation == "shifted" else self.plant.model
        model = self.plant.at_margins() if self.situation == "margins" else model
        episode = ModelScenario(model, self.task, **options.get(self.situation, {})).draw(seed)
        episode.conditions += _wander(random, len(episode.conditions))
        return episode
