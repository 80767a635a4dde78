"""The compiled step of a batch of episodes: the plant, its sensors and the reward."""

from copy import copy
from typing import Self

import numpy as np

from lumen_id._arguments import LARGEST
from lumen_id._compiled import Record, array, finite, jit
from lumen_id._errors import LumenError
from lumen_id.control._simulation._episode import Episode, Scenario
from lumen_id.control._task._task import Reward
from lumen_id.models.internal import call_step

_DIVERGED = 1e3  # scales from nominal, at which any output ends an episode


class PlantLimits(Record):
    """A task's bounds on the commands, and its red lines for each output."""

    low: np.ndarray
    high: np.ndarray
    trip_low: np.ndarray
    trip_high: np.ndarray

    def __init__(self, scenario: Scenario) -> None:
        task, outputs = scenario.task, scenario.ports.outputs
        nominal, reach = outputs.array("nominal"), _DIVERGED * outputs.array("scale")
        self.low, self.high = task.low, task.high
        self.trip_low, self.trip_high = nominal - reach, nominal + reach
        for limit in task.shutdown:
            if limit.name in outputs.names:
                j = outputs.names.index(limit.name)
                self.trip_low[j] = max(self.trip_low[j], limit.low)
                self.trip_high[j] = min(self.trip_high[j], limit.high)


class Scripts(Record):
    """What is fixed before the first action, by episode. `Episode` explains most fields."""

    parameters: np.ndarray
    delays: np.ndarray  # of the commands
    stuck: np.ndarray
    initial: np.ndarray  # the commands before the first sample
    taps: np.ndarray
    first_tap: np.ndarray  # each sensor's taps are zero before this one,
    end_tap: np.ndarray  # and from this one on
    references: np.ndarray  # these four go by sample first
    conditions: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    def __init__(self, episode: Episode, size: int) -> None:
        self.parameters = np.zeros((size, len(episode.model.kernel.parameters)))
        self.initial = np.zeros((size, len(episode.commands)))
        self.taps = np.zeros((size, *episode.taps.shape))
        self.delays, self.stuck = np.zeros((2, *self.initial.shape), np.int64)
        self.first_tap, self.end_tap = np.zeros((2, size, len(episode.taps)), np.int64)
        tables = episode.references, episode.conditions, episode.gain, episode.offset
        self.references, self.conditions, self.gain, self.offset = (
            np.zeros((len(table), size, table.shape[1])) for table in tables
        )

    def load(self, place: int, episode: Episode) -> None:
        used, lags = episode.taps != 0, episode.taps.shape[1]
        self.taps[place, :, :lags], self.parameters[place] = episode.taps, episode.model.kernel.parameters
        self.first_tap[place], self.end_tap[place] = used.argmax(axis=1), lags - used[:, ::-1].argmax(axis=1)
        self.delays[place] = episode.model.ports.delays[: len(episode.commands)]
        self.stuck[place], self.initial[place] = episode.stuck, episode.commands
        self.references[:, place], self.conditions[:, place] = episode.references, episode.conditions
        self.gain[:, place], self.offset[:, place] = episode.gain, episode.offset


class Plant(Record):
    """``size`` episodes like the one given, and their logs. These go by sample, and then by episode."""

    _local = ("address",)

    address: int  # of the model's step function
    layout: np.ndarray
    readout: np.ndarray
    limits: PlantLimits
    scripts: Scripts
    states: np.ndarray
    applied: np.ndarray  # row k is the command that follows reading k
    truth: np.ndarray
    readings: np.ndarray
    tripped: np.ndarray = array("size", dtype=np.bool_)  # whether the last sample crossed a red line
    z: np.ndarray = array("arguments")  # these three are scratch space for `call_step`
    out: np.ndarray = array("results")
    work: np.ndarray = array("work")

    def __init__(self, scenario: Scenario, episode: Episode, size: int) -> None:
        self._model, kernel, n = episode.model, episode.model.kernel, episode.model.order
        self.layout = kernel.layout
        self.readout = kernel.layout if episode.readout is None else episode.readout
        self.limits, self.scripts = PlantLimits(scenario), Scripts(episode, size)
        widths = n, len(episode.commands), kernel.n_outputs, len(scenario.sensors)
        self.states, self.applied, self.truth, self.readings = (
            np.zeros((len(episode.gain), size, width)) for width in widths
        )
        sizes = {"arguments": n + kernel.n_inputs, "results": n + kernel.n_outputs, "work": kernel.work_size}
        super().__init__(size=size, **sizes)

    def _bind(self) -> None:
        self.address = self._model.kernel.address

    def loaded(self, place: int, episode: Episode) -> Self:
        """With an episode at its first sample. It is a copy if its sensors need room for more taps."""
        plant, more = self, episode.taps.shape[1] - self.scripts.taps.shape[2]
        if more > 0:
            plant = copy(self)
            plant.scripts = copy(self.scripts)
            plant.scripts.taps = np.pad(self.scripts.taps, ((0, 0), (0, 0), (0, more)))
        plant.scripts.load(place, episode)
        plant.states[0, place] = episode.state
        _observe(plant, place, 0)
        return plant


class Outcomes(Record):
    """How each episode's present sample is scored, and the result."""

    sharpness: float  # these four are those of `Reward`
    travel: float
    economy: float
    shutdown: float
    minimised: int
    tracked: np.ndarray
    units: np.ndarray  # of a relative error, or 0 for the set point itself
    limited: np.ndarray  # for each limit, its output
    low: np.ndarray
    high: np.ndarray
    penalties: np.ndarray
    samples: np.ndarray = array("size", dtype=np.int64)
    signals: np.ndarray = array("size", "signals")  # the readings, the set points and the last commands
    truth: np.ndarray = array("size", "truths")  # the outputs and the health inputs
    broken: np.ndarray = array("size", "limits", dtype=np.bool_)
    rewards: np.ndarray = array("size")

    def __init__(self, scenario: Scenario, reward: Reward, size: int) -> None:
        task, outputs = scenario.task, scenario.ports.outputs.names
        if reward.economy and task.minimise is None:
            raise LumenError("The reward has an economy term, but the task names no output to minimise.")
        vars(self).update({name: float(weight) for name, weight in vars(reward).items()})
        self.minimised, limits = outputs.index(task.minimise or outputs[0]), task.watching(outputs).limits
        self.tracked = np.array(task.tracked_among(outputs))
        self.units = task.error_units(np.zeros(len(task.tracked)))
        self.limited = np.array([outputs.index(limit.name) for limit in limits], np.int64)
        table = [(limit.low, limit.high, limit.penalty * limit.enforced) for limit in limits]
        self.low, self.high, self.penalties = np.array(table, np.float64).reshape(-1, 3).T.copy()
        signals = len(scenario.sensors) + len(task.tracked) + len(task.commands)
        truths = len(outputs) + len(scenario.ports.health)
        super().__init__(size=size, signals=signals, truths=truths, limits=len(limits))


@jit
def _evaluate(plant: Plant, place: int, k: int, known: int, layout: np.ndarray) -> None:
    """Call the model at sample ``k``. Commands after sample ``known`` are taken to stay as they were."""
    scripts, z, n, count = plant.scripts, plant.z, plant.states.shape[2], plant.applied.shape[2]
    for i in range(n):
        z[i] = plant.states[k, place, i]
    for i in range(count):
        row = min(k - scripts.delays[place, i], known, scripts.stuck[place, i] - 1)
        z[n + i] = plant.applied[row, place, i] if row >= 0 else scripts.initial[place, i]
    for i in range(scripts.conditions.shape[2]):
        z[n + count + i] = scripts.conditions[k, place, i]
    call_step(plant.address, scripts.parameters[place], layout, z, plant.out, plant.work, plant.work, 0)


@jit
def _observe(plant: Plant, place: int, k: int) -> None:
    """Log the true outputs and the readings at sample ``k``, and whether a red line is crossed."""
    _evaluate(plant, place, k, k - 1, plant.readout)
    scripts, truth, readings, n = plant.scripts, plant.truth, plant.readings, plant.states.shape[2]
    plant.tripped[place] = False
    for j in range(truth.shape[2]):
        value = plant.out[n + j]
        plant.tripped[place] |= not plant.limits.trip_low[j] <= value <= plant.limits.trip_high[j]
        truth[k, place, j] = value if abs(value) < LARGEST else truth[max(k - 1, 0), place, j]
    for j in range(readings.shape[2]):
        value = 0.0
        for lag in range(scripts.first_tap[place, j], scripts.end_tap[place, j]):
            value += scripts.taps[place, j, lag] * truth[max(k - lag, 0), place, j]
        if np.isnan(scripts.gain[k, place, j]):
            readings[k, place, j] = readings[k - 1, place, j] if k else value
        else:
            readings[k, place, j] = scripts.gain[k, place, j] * value + scripts.offset[k, place, j]


@jit
def step_plant(plant: Plant, place: int, k: int, commands: np.ndarray) -> bool:
    """Clip and apply ``commands`` at sample ``k``, observe the next, and say whether it crosses a red line."""
    for i, command in enumerate(commands):
        plant.applied[k, place, i] = min(max(command, plant.limits.low[i]), plant.limits.high[i])
    _evaluate(plant, place, k, k, plant.layout)
    for i in range(plant.states.shape[2]):
        plant.states[k + 1, place, i] = plant.out[i]
    _observe(plant, place, k + 1)
    return plant.tripped[place]


@jit
def step_batch(plant: Plant, outcomes: Outcomes, moving: np.ndarray, actions: np.ndarray) -> bool:
    """Step the ``moving`` episodes and score all. If an action is not finite, do nothing and return False."""
    for place in range(len(moving)):
        for action in actions[place]:
            if moving[place] and not finite(action):
                return False
    scripts, sensors, outputs = plant.scripts, plant.readings.shape[2], plant.truth.shape[2]
    for place in range(len(moving)):
        if moving[place]:
            step_plant(plant, place, outcomes.samples[place], actions[place])
            outcomes.samples[place] += 1
        k, signals, truth = outcomes.samples[place], outcomes.signals[place], outcomes.truth[place]
        reward = -outcomes.shutdown * plant.tripped[place]
        for j in range(len(truth)):
            truth[j] = plant.truth[k, place, j] if j < outputs else scripts.conditions[k, place, j - outputs]
        for j in range(sensors):
            signals[j] = plant.readings[k, place, j]
        for j, row in enumerate(outcomes.tracked):
            signals[sensors + j] = setpoint = scripts.references[k, place, j]
            unit = outcomes.units[j] if outcomes.units[j] else abs(setpoint)
            reward += np.exp(-outcomes.sharpness * abs(truth[row] - setpoint) / unit) - 1.0
        for i, initial in enumerate(scripts.initial[place]):
            last = plant.applied[k - 1, place, i] if k else initial
            signals[sensors + len(outcomes.tracked) + i] = last
            reward -= outcomes.travel * abs(last - (plant.applied[k - 2, place, i] if k > 1 else initial))
        for j, row in enumerate(outcomes.limited):
            outcomes.broken[place, j] = not outcomes.low[j] <= truth[row] <= outcomes.high[j]
            reward -= outcomes.broken[place, j] * outcomes.penalties[j]
        reward -= outcomes.economy * truth[outcomes.minimised]
        outcomes.rewards[place] = reward if moving[place] else 0.0
    return True
