"""Isolation of a health factor by its lasting effect on the open-loop residuals.

A model that was fitted on slowly changing health knows where a jump leads, and not how it begins. The filter's
hypotheses rest on the first innovations, so they may fit a large jump badly. Here each factor is stepped in a free
run of its own, and the difference from an unchanged run is fitted to the residuals by generalised least squares.
"""

from typing import NamedTuple

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, variable
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._monitor._residuals import Residuals
from lumen_id.estimators.internal import copy, plausible_sign
from lumen_id.models.internal import advance

_WEIGHT = 0.2  # of a new sample in the moving averages, which take out the sensors' noise
_CATCH_UP = 3  # further steps of the runs in each sample, until they are as old as the fault
_RIDGE = 1e-9  # keeps the correlation matrix definite
_TINY = 1e-300


class Fits(NamedTuple):
    """The share of the residuals that each factor leaves unexplained, and the least that a wrong sensor would."""

    factors: np.ndarray
    sensor: float


class LastingEffects(Record):
    """The last row of an array is for the unchanged run, or for the residuals themselves."""

    residuals: Residuals
    precision: np.ndarray  # the inverse of the healthy residuals' covariance
    steps: np.ndarray  # of each factor: halfway to the further end of its range
    one_sided: np.ndarray
    behind: int = variable(0)  # samples by which the runs are younger than the fault
    states: np.ndarray = array("runs", "length")
    inputs: np.ndarray = array("runs", "inputs")
    outputs: np.ndarray = array("runs", "sensors")
    averages: np.ndarray = array("runs", "sensors")
    weighted: np.ndarray = array("sensors")
    squares: np.ndarray = array("runs")
    products: np.ndarray = array("runs")  # with the residuals
    by_sensor: np.ndarray = array("sensors")  # the squares that any error of that sensor would explain

    def __init__(self, design: MonitorDesign, residuals: Residuals) -> None:
        ports, covariance = design.model.ports, design.limits.residual_covariance
        sizes = {"inputs": len(ports.inputs), "sensors": len(ports.outputs), "runs": len(ports.health) + 1}
        super().__init__(length=design.model.delay_lines[-1], **sizes)
        self.residuals, scales = residuals, np.outer(residuals.scale, residuals.scale)
        self.precision = np.linalg.inv(covariance / scales + _RIDGE * np.eye(len(scales))) / scales
        down, up = (ports.health.array(end) - ports.health.array("nominal") for end in ("low", "high"))
        reach = np.where(up > -down, up, down)
        self.steps = np.where(np.isfinite(reach) & (reach != 0), reach / 2, ports.health.array("scale"))
        self.one_sided = np.array([plausible_sign(factor) != 0 for factor in ports.health])
        self.step()  # loads the compiled code, so that no alarm has to wait for it

    def begin(self, age: int) -> None:
        """For a fault that began ``age`` samples before the present one."""
        loop, factors = self.residuals.predictor, np.arange(len(self.steps))
        self.clear()
        self.behind, self.states[:], self.inputs[:] = age, loop.states[loop.older], loop.inputs[loop.older]
        self.inputs[factors, factors - len(factors)] += self.steps

    def step(self) -> None:
        """Take in a sample. Where a sensor was not read, its averages stand."""
        _follow(self)

    def fits(self) -> Fits:
        total = self.squares[-1] + _TINY
        left = 1 - self._multiples() * self.products[:-1] / total
        return Fits(np.where(np.isfinite(left), left, 1.0), float(1 - self.by_sensor.max() / total))

    def size(self, factor: int) -> float:
        return float(self._multiples()[factor] * self.steps[factor])

    def estimate(self, factor: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The plant's health, state and offsets, if this factor has jumped."""
        (health, state, offsets), multiple = self.residuals.predictor.estimate(), self._multiples()[factor]
        jump = multiple * self.steps * (np.arange(len(health)) == factor)
        return health + jump, state + multiple * (self.states[factor] - self.states[-1]), offsets

    def _multiples(self) -> np.ndarray:
        multiples = self.products[:-1] / (self.squares[:-1] + _TINY)
        return np.where(self.one_sided & (multiples < 0), 0.0, multiples)


@inline
def _weigh(effects: LastingEffects, values: np.ndarray) -> None:
    for j in range(len(values)):
        total = 0.0
        for i in range(len(values)):
            total += effects.precision[j, i] * values[i]
        effects.weighted[j] = total


@jit
def _follow(effects: LastingEffects) -> None:
    residuals, outputs, averages = effects.residuals, effects.outputs, effects.averages
    ekf, delays, last = residuals.ekf, residuals.predictor.delays, len(outputs) - 1
    further = min(effects.behind, _CATCH_UP)
    effects.behind -= further
    for run in range(last + 1):
        copy(effects.inputs[run, : ekf.n_commands], ekf.sample.inputs)
        for _ in range(1 + further):
            advance(
                ekf.kernel, delays, effects.states[run], effects.inputs[run : run + 1], outputs[run : run + 1]
            )
    for run in range(last + 1):
        for j in range(ekf.n_sensors):
            if finite(residuals.open_loop[j]):
                new = residuals.open_loop[j] if run == last else outputs[run, j] - outputs[last, j]
                averages[run, j] += _WEIGHT * (new - averages[run, j])
        _weigh(effects, averages[run])
        for j in range(ekf.n_sensors):
            effects.squares[run] += effects.weighted[j] * averages[run, j]
            effects.products[run] += effects.weighted[j] * averages[last, j]
    for j in range(ekf.n_sensors):
        effects.by_sensor[j] += effects.weighted[j] ** 2 / effects.precision[j, j]
