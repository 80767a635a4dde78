"""Model predictive controllers. They share one planner, and differ only in what they know."""

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import as_seed, whole_number
from lumen_id._compiled import jit
from lumen_id._errors import DivergenceError, LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Controller
from lumen_id.control._interface._monitoring import is_blind, trusted_readings
from lumen_id.control._interface._screen import Screen
from lumen_id.control._mpc._planner import MpcSettings, Planner
from lumen_id.control._task._task import Task
from lumen_id.estimators import Filter, Noise, default_noise
from lumen_id.models import Model
from lumen_id.models.internal import as_model

if TYPE_CHECKING:
    from lumen_id.diagnosis import Context, Diagnoser

MAX_SAMPLES = 256
_OFFSET_DRIFT, _FIT_SHARE, _SLOWNESS = 0.002, 0.2, 1.5
_BIAS_RATE, _BIAS_NOISE = 1 / 200, 0.15  # per sample, and the most noise it adds, over the model's error


class PlanningController(Controller):
    """An MPC but for its source of knowledge, which `inform` supplies.

    Attributes:
        degraded: Raised while a set point is out of reach, a valve is stuck, solves fail, or it is blind.
    """

    def __init__(self, planner: Planner, task: Task, *, measured: bool = True) -> None:
        self.planner, self.task, self._short = planner, task, False
        self.screen = Screen(task, planner.model.ports.outputs, planner.model, measured=measured)
        self.sensors = self.screen.names

    @property
    def target(self) -> np.ndarray:
        """The commands of the steady state that it steers to."""
        return self.planner.rest[self.planner.model.order :].copy()

    @property
    def failures(self) -> int:
        """How many samples since the reset had no solution. It then follows its last plan, and holds."""
        return self.planner.failures

    def reset(self, commands: ArrayLike) -> None:
        self.planner.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = self._short = False

    @abstractmethod
    def inform(self, measurements: ArrayLike, context: "Context | None") -> None:
        """Write the present state, and whatever else is known, into the planner."""

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: "Context | None" = None
    ) -> np.ndarray:
        planner, screen = self.planner, self.screen
        screen.step(measurements, setpoint)
        planner.setpoint[:] = screen.setpoint
        self.inform(screen.readings, context)
        if not (screen.degraded and np.isnan(screen.setpoint).any()):  # with none so far, it holds
            self._short = not planner.solve() or planner.loss.item(0) > (0.5 if self._short else 1.0)
        self.degraded = self._short or screen.degraded or (self.diagnoser is not None and is_blind(context))
        return planner.last.copy()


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
        super().__init__(Planner(model, task, settings or MpcSettings()), task)
        noise = noise or _steady_noise(model)
        self.filter = Filter(model, factors="none", noise=noise, jumps=False, feedback=True)

    def reset(self, commands: ArrayLike) -> None:
        super().reset(commands)
        self.filter.reset()

    def inform(self, measurements: ArrayLike, context: "Context | None") -> None:
        planner = self.planner
        if self.screen.misled:
            self.filter.reset()
        try:
            self.filter.step(planner.last, measurements)
            planner.state[:], planner.offsets[:] = self.filter.state, self.filter.offsets
        except DivergenceError:
            self.filter.reset()
            planner.state[:] = np.nan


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

    Its `step` needs the context of ``Monitor(diagnoser, feedback=True)``. `run_episode` supplies it.
    """

    _samples = 1

    def __init__(
        self, diagnoser: "Diagnoser | PathLike", task: Task, *, settings: MpcSettings | None = None
    ) -> None:
        from lumen_id.diagnosis.internal import as_diagnoser

        diagnoser = as_diagnoser(diagnoser)
        planner = Planner(diagnoser.tracked, task, settings or MpcSettings(), samples=self._samples)
        super().__init__(planner, task)
        self.diagnoser, self._bias = diagnoser, np.zeros(len(planner.offsets))
        noise, error = (diagnoser.model.ports.outputs.array(field) for field in ("noise", "error"))
        quiet = np.divide(error, noise, out=np.ones(len(noise)), where=noise * error > 0)
        self._bias_rates = np.minimum(2 * (_BIAS_NOISE * quiet) ** 2, _BIAS_RATE)

    def reset(self, commands: ArrayLike) -> None:
        super().reset(commands)
        self._bias[:] = 0.0

    def inform(self, measurements: ArrayLike, context: "Context | None") -> None:
        planner = self.planner
        if context is None or context.state.shape != planner.state.shape:
            raise LumenError(
                "This controller needs the context of its own diagnoser. "
                "Pass Monitor(diagnoser, feedback=True).step(last_commands, measurements)."
            )
        planner.state[:], planner.health[:], planner.stuck_at[:] = (
            context.state,
            context.health,
            context.stuck_at,
        )
        if self.screen.misled:
            self._bias[:] = 0.0
        _add_bias(
            self._bias,
            self._bias_rates,
            self.screen.drift,
            trusted_readings(context, self.screen),
            context.outputs,
            context.offsets,
            planner.offsets,
        )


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

    The samples come in opposite pairs, and are the same standard draws at every step.
    """

    def __init__(
        self,
        diagnoser: "Diagnoser | PathLike",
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
        self._draws, self._floor = np.vstack([draws, -draws]), np.diag(1e-10 * scales**2)

    def inform(self, measurements: ArrayLike, context: "Context | None") -> None:
        super().inform(measurements, context)
        assert context is not None
        try:
            root = np.linalg.cholesky(context.health_covariance + self._floor)
        except np.linalg.LinAlgError:
            root = np.diag(context.health_std)
        self.planner.health[:, 0] += self._draws @ root.T
