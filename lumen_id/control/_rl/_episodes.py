"""The surrogate's training episodes: what is randomised, and the curriculum that brings it in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from lumen_id._arguments import number, store, whole_number
from lumen_id.control._simulation._episode import Episode, ModelScenario, delay_taps, fault_names, stream
from lumen_id.control._simulation._faults import Fault, FaultRange
from lumen_id.control._simulation._starts import Starts
from lumen_id.control._task._references import Narrowed
from lumen_id.control._task._task import Task
from lumen_id.models import Channels, Model, Ports

SETPOINTS = "setpoints"  # the key in an episode's metadata of the set points that the policy is shown
_CHANGED = 3.0  # how many health factors are off nominal in an average episode
_LEAST_NOISE = 0.2  # without any noise, a monitor takes a steady sensor for a frozen one
_FURTHEST = 4.0  # scales by which a health factor may leave its nominal value


@dataclass(frozen=True, kw_only=True)
class Randomisation:
    """How the surrogate varies between episodes.

    Attributes:
        health: How far health factors start from nominal, and drift, as a share of their training range.
        faults: The share of episodes with a sudden fault: a jump in health and, if a diagnoser watches, a
            wrong sensor or a stuck valve.
        model_error: A factor on the model's own slow error, which is added to the true outputs.
        delay: Dead times are up to this many samples longer than the model's.
        noise: A factor on the sensor noise.
    """

    health: float = 0.5
    faults: float = 0.3
    model_error: float = 1.5
    delay: int = 1
    noise: float = 1.0

    def __post_init__(self) -> None:
        most = {"health": 1, "faults": 1, "delay": 10}
        for name in (field.name for field in fields(self)):
            number(f"The randomisation '{name}'", getattr(self, name), 0, most.get(name, 100))
        store(self, delay=whole_number("delay", self.delay, 0))


def curriculum(progress: float) -> tuple[float, float, float]:
    """The shares of the envelope, the randomisation and the noise, at this share of the training."""
    stages = (((0.0, 0.1), (0.3, 1.0)), ((0.1, 0.25), (0.0, 1.0)), ((0.25, 0.35), (_LEAST_NOISE, 1.0)))
    envelope, randomisation, noise = (float(np.interp(progress, *stage)) for stage in stages)
    return envelope, randomisation, noise


@dataclass(eq=False)
class SurrogateScenario:
    """Randomised episodes of a model.

    Attributes:
        diagnosed: Whether sensors and valves may fail, and half of the faults are flagged.
        starts: Where episodes begin, if not at rest.
        progress: The place in the curriculum, from 0 to 1.
    """

    model: Model
    task: Task
    randomisation: Randomisation
    diagnosed: bool = False
    starts: Starts | None = None
    progress: float = 1.0
    flag = False

    @property
    def ports(self) -> Ports:
        return self.model.ports

    @property
    def sensors(self) -> Channels:
        return self.model.ports.outputs

    def advance_to(self, progress: float) -> None:
        self.progress = progress

    @cached_property
    def _reach(self) -> np.ndarray:
        """How far each health factor may fall (first row) and rise."""
        health = self.ports.health
        bounds = np.array([health.array("low"), health.array("high")]) - health.array("nominal")
        return np.clip(bounds, -_FURTHEST * health.array("scale"), _FURTHEST * health.array("scale"))

    @cached_property
    def _late_models(self) -> list[Model]:
        def late(extra: int) -> Model:
            commands = Channels(replace(c, delay=c.delay + extra) for c in self.ports.commands)
            return self.model.replace(ports=replace(self.ports, commands=commands))

        return [late(extra) for extra in range(self.randomisation.delay + 1)]

    def draw(self, seed: int, faults: Sequence[Fault | FaultRange] | None = None) -> Episode:
        envelope, strength, noise = curriculum(self.progress)
        rng, settings, health = stream(seed, "randomisation"), self.randomisation, self.ports.health
        task = replace(self.task, references=Narrowed(self.task.references, [envelope]))
        changed = rng.random((2, len(health))) * len(health) < _CHANGED * np.array([[1.0], [0.5]])
        fall, rise = strength * settings.health * self._reach
        starts, drifts = changed * rng.uniform(fall, rise, changed.shape)
        starts += health.array("nominal")
        scenario = ModelScenario(
            self.model,
            task,
            health={name: (start, start) for name, start in zip(health.names, starts, strict=True)},
            ageing={name: (drift, drift) for name, drift in zip(health.names, drifts, strict=True) if drift},
            random_faults=self._kinds,
            fault_share=strength * settings.faults,
            noise=noise * settings.noise,
            starts=self.starts,
        )
        episode = scenario.draw(seed, faults)
        low, high = health.array("nominal") + self._reach
        np.clip(episode.conditions, low, high, out=episode.conditions)
        self._add_model_error(episode, rng, strength * settings.model_error)
        if rng.random() < strength:
            episode.model = self._late_models[rng.integers(settings.delay + 1)]
            episode.taps = self._late_taps(rng.random() * settings.delay)
        return episode

    @cached_property
    def _kinds(self) -> list[FaultRange]:
        """Jumps of health, each way that has room, make up three in five of the diagnosed faults."""
        jumps = [
            FaultRange([name], 0.3 * reach, 0.9 * reach)
            for name, both in zip(self.ports.health.names, self._reach.T, strict=True)
            for reach in both
            if abs(reach) > 0.5 * np.abs(both).max()
        ]
        if not self.diagnosed:
            return jumps
        names = list(fault_names(self.ports, self.sensors))
        valves, sensors = ([n for n in names if n.startswith(kind)] for kind in ("stuck_", "sensor_"))
        others = [FaultRange(valves), FaultRange(sensors, 0.05, 0.2, signed=True)]
        return jumps + others * max(len(jumps) // 3, 1)

    def _add_model_error(self, episode: Episode, rng: np.random.Generator, factor: float) -> None:
        """Make the plant's outputs differ from the model's by a constant and a slow wander.

        The sensors read that difference, and the reward counts it through shifted set points.
        """
        sensors, samples = self.sensors, np.arange(len(episode.references))
        errors = np.empty(episode.offset.shape)
        for j, channel in enumerate(sensors):
            interval = max(2 * channel.error_time / self.ports.dt, 10.0)
            knots = rng.standard_normal(int(len(samples) / interval) + 2) + rng.standard_normal()
            errors[:, j] = np.interp(samples / interval, np.arange(len(knots)), knots)
        errors *= factor * np.sqrt(0.5) * sensors.array("error")
        episode.offset += errors
        episode.metadata[SETPOINTS] = episode.references
        episode.references = episode.references - errors[:, self.task.tracked_among(sensors.names)]

    def _late_taps(self, extra: float) -> np.ndarray:
        """Sensors that have a delay get ``extra`` samples more."""
        delays = self.sensors.delays + extra * (self.sensors.delays > 0)
        return delay_taps(delays, int(delays.max()) + 2)
