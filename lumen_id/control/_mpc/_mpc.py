"""Model predictive controllers. They share one planner, and differ only in what they know."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lumen_id import diagnosis
from lumen_id._arguments import as_seed, whole_number
from lumen_id._compiled import jit
from lumen_id._errors import DivergenceError, LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Controller, is_blind
from lumen_id.control._interface._screen import Screen
from lumen_id.control._mpc._planner import Planner
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.estimators import Filter, Noise, default_noise
from lumen_id.models import Model
from lumen_id.models.internal import as_model

MAX_SAMPLES = 256
_LOST, _REGAINED = 1.0, 0.5  # tolerances of remaining error at which the flag goes up, and down again
_OFFSET_DRIFT = 0.002  # of the filter's offsets, as `default_noise` takes it
_FIT_SHARE = 0.2  # of the process noise that follows from the fit, the share that is kept
_SLOWNESS = 1.5  # an offset's time constant, over its loop's dead time
_BIAS_RATE, _BIAS_NOISE = 1 / 200, 0.15  # per sample, and the most noise it adds, over the model's error


class PlanningController(Controller):
    """An MPC but for its estimator, which `estimate` supplies.

    Attributes:
        degraded: Raised while a set point is out of reach, a valve is stuck, solves fail, or it is blind.
    """

    def __init__(self, planner: Planner, task: Task, *, measured: bool = True) -> None:
        self.planner, self.task, self._lost = planner, task, False
        self.screen = Screen(task, planner.model.ports.outputs, planner.model, measured=measured)
        self.sensors = self.screen.names

    @property
    def target(self) -> np.ndarray:
        """The commands of the steady state that it steers to."""
        return self.planner.state.target_commands.copy()

    @property
    def failures(self) -> int:
        """How many samples since the reset had no solution. It then follows its last plan, and holds."""
        return self.planner.failures

    def reset(self, commands: ArrayLike) -> None:
        self.planner.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = self._lost = False

    @abstractmethod
    def estimate(self, commands: np.ndarray, context: Context | None) -> bool:
        """Tell the planner what is known after the last ``commands``. Returns whether that is blind."""

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        planner, screen = self.planner, self.screen
        screen.step(measurements, setpoint)
        doubtful, blind = screen.degraded, self.estimate(planner.state.commands, context)
        if not (doubtful and np.isnan(screen.setpoint).any()):  # with none so far, it holds
            solved = planner.step(screen.setpoint)
            self._lost = not solved or planner.state.loss > (_REGAINED if self._lost else _LOST)
        self.degraded = self._lost or doubtful or blind
        return planner.state.commands.copy()


class Mpc(PlanningController):
    """MPC on a fixed model. A filter estimates its state, and an offset per output against steady errors.

    With a Wiener model this is DLR's design, and with a linear one the classical design.

    Args:
        noise: The filter's noise levels. The default follows from the fit, with offsets that wander freely.
    """

    def __init__(
        self,
        model: Model | PathLike,
        task: Task,
        *,
        settings: MpcSettings | None = None,
        noise: Noise | None = None,
    ) -> None:
        model = as_model(model)
        super().__init__(Planner(model, task, settings), task)
        noise = noise or _steady_noise(model)
        self.filter = Filter(model, factors="none", noise=noise, jumps=False, feedback=True)

    def reset(self, commands: ArrayLike) -> None:
        super().reset(commands)
        self.filter.reset()

    def estimate(self, commands: np.ndarray, context: Context | None) -> bool:
        if self.screen.misled:
            self.filter.reset()
        try:
            self.filter.step(commands, self.screen.readings)
            self.planner.set_estimate(self.filter.state, self.filter.offsets)
        except DivergenceError:
            self.filter.reset()
            self.planner.set_estimate(np.nan)
        return False


def _steady_noise(model: Model) -> Noise:
    """Offsets that wander freely, but follow no faster than each output's dead time allows.

    The filter's own default chases the model's error during moves. In a loop, that turns a wrong gain into
    an oscillation.
    """
    noise, ports = default_noise(model, offset_drift=_OFFSET_DRIFT), model.ports
    process = noise.process - (1 - _FIT_SHARE) * default_noise(model).process
    samples = _SLOWNESS * (2 + ports.commands.delays.max() + ports.outputs.delays)
    sensor = np.maximum(noise.sensor.diagonal(), process.diagonal()[model.order :] * samples**2)
    return replace(
        noise,
        process=process,
        sensor=np.diag(sensor),
        stirred=0 * noise.stirred,
        familiar=noise.familiar[:, :0],
    )


class AdaptiveMpc(PlanningController):
    """MPC on the monitor's context. It follows health, ignores faulty sensors and plans around stuck valves.

    Given no context, its `step` makes its own from the measurements and its own commands.
    """

    _samples = 1

    def __init__(
        self, diagnoser: "diagnosis.Diagnoser | PathLike", task: Task, *, settings: MpcSettings | None = None
    ) -> None:
        from lumen_id.diagnosis.internal import LoopMonitor, as_diagnoser

        self.diagnoser = diagnoser = as_diagnoser(diagnoser)
        super().__init__(Planner(diagnoser.tracked, task, settings, scenarios=self._samples), task)
        noise, error = (diagnoser.model.ports.outputs.array(field) for field in ("noise", "error"))
        quiet = np.divide(error, noise, out=np.ones(len(noise)), where=noise * error > 0)
        self._bias, self._rates = np.zeros(len(noise)), np.minimum(2 * (_BIAS_NOISE * quiet) ** 2, _BIAS_RATE)
        self._monitor, self._offsets = LoopMonitor(diagnoser), np.zeros(len(noise))

    def reset(self, commands: ArrayLike) -> None:
        super().reset(commands)
        self._monitor.reset()
        self._bias[:] = 0.0

    def estimate(self, commands: np.ndarray, context: Context | None) -> bool:
        screen = self.screen
        context = self._monitor.step(commands, screen.readings, restart=screen.misled, given=context)
        if screen.misled:
            self._bias[:] = 0.0
        measured, limits = screen.trusted_readings(context), screen.ranges.drift
        _add_bias(self._bias, self._rates, limits, measured, context.outputs, context.offsets, self._offsets)
        self.planner.set_estimate(context.state, self._offsets)
        self.planner.set_faults(self._health(context), context.stuck_at)
        return is_blind(context)

    def _health(self, context: Context) -> np.ndarray:
        return context.health


@jit
def _add_bias(
    bias: np.ndarray,
    rates: np.ndarray,
    limits: np.ndarray,
    measured: np.ndarray,
    estimated: np.ndarray,
    offsets: np.ndarray,
    total: np.ndarray,
) -> None:
    """The monitor's offsets fade, which would leave a steady error. Its mean residual removes that.

    A residual beyond its limit comes from a monitor that has lost the plant, and is left out.
    """
    for j in range(len(bias)):
        if abs(measured[j] - estimated[j]) < limits[j]:
            bias[j] += rates[j] * (measured[j] - estimated[j] - bias[j])
        total[j] = offsets[j] + bias[j]


class ScenarioMpc(AdaptiveMpc):
    """`AdaptiveMpc` over ``samples`` of the health estimate: the mean cost, and the limits of the worst.

    The samples come in antithetic pairs, and are the same standard draws at every step.
    """

    def __init__(
        self,
        diagnoser: "diagnosis.Diagnoser | PathLike",
        task: Task,
        *,
        settings: MpcSettings | None = None,
        samples: int = 4,
        seed: int = 0,
    ) -> None:
        self._samples = whole_number("samples", samples, 2, MAX_SAMPLES)
        if self._samples % 2:
            raise LumenError(f"Choose an even number of samples from 2 to {MAX_SAMPLES}, not {samples}.")
        super().__init__(diagnoser, task, settings=settings)
        scales = self.planner.model.ports.health.array("scale")
        draws = np.random.default_rng(as_seed(seed)).standard_normal((self._samples // 2, len(scales)))
        draws /= np.sqrt(np.mean(draws**2, axis=1, keepdims=True))
        self._draws, self._jitter = np.vstack([draws, -draws]), np.diag(1e-10 * scales**2)

    def _health(self, context: Context) -> np.ndarray:
        try:
            root = np.linalg.cholesky(context.health_covariance + self._jitter)
        except np.linalg.LinAlgError:
            root = np.diag(context.health_std)
        return (context.health + self._draws @ root.T)[:, None]
