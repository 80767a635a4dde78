"""Residual generation: what the residual tests and the classifier see of a sample."""

import numpy as np

from lumen_id._compiled import Record, array, inline, jit, variable
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._monitor._open_loop import OpenLoop, predict_open_loop
from lumen_id.diagnosis._monitor._signal_check import SignalCheck, check_signals
from lumen_id.estimators.internal import Ekf

LARGEST = 1e4  # healthy standard deviations: no residual counts for more
_QUICK, _STEADY = 0.3, 0.06  # the weight of a new sample in the two moving averages
_EARLY = 12  # samples of an alarm, after which its first direction is kept
_LEAST_SQUARE = 1e-12  # of an average's length, so that it has a direction


def feature_names(outputs: list[str]) -> list[str]:
    return [*(f"{group}_{name}" for group in ("quick", "steady", "early") for name in outputs), "log_size"]


class Residuals(Record):
    ekf: Ekf
    nominal: Ekf  # goes on assuming a healthy plant, once the other is reconfigured
    signals: SignalCheck
    predictor: OpenLoop
    scale: np.ndarray  # the healthy standard deviations of `open_loop`
    # The innovations of a filter that assumes a healthy plant, whitened.
    whitened: np.ndarray = array("sensors")
    used: np.ndarray = array("sensors", dtype=np.bool_)  # one that is not used is 0
    live: np.ndarray = array("sensors", dtype=np.bool_)  # or is between the readings of a slow sensor
    # The new readings, and those less the open-loop prediction. Both are NaN where nothing can be compared.
    readings: np.ndarray = array("sensors", initial=np.nan)
    open_loop: np.ndarray = array("sensors", initial=np.nan)
    # Moving averages of that over its scale, and the classifier's features, as in `feature_names`.
    quick: np.ndarray = array("sensors")
    steady: np.ndarray = array("sensors")
    features: np.ndarray = array("features")
    alarm_age: int = variable(0)

    def __init__(self, design: MonitorDesign, ekf: Ekf, nominal: Ekf) -> None:
        self.ekf, self.nominal, ports, limits = ekf, nominal, design.model.ports, design.limits
        super().__init__(sensors=len(ports.outputs), features=len(feature_names(ports.outputs.names)))
        self.signals, self.predictor = SignalCheck(len(ports.commands), limits.streaks), OpenLoop(design)
        self.scale = np.sqrt(np.diag(limits.residual_covariance))

    def reset(self) -> None:
        for record in (self, self.signals, self.signals.repeats, self.signals.absences, self.predictor):
            record.clear()


@jit
def generate(residuals: Residuals, reconfigured: bool, alarmed: bool, only_ageing: bool) -> bool:
    """Take in a sample after both filters have. Say whether some signal is missing or frozen."""
    signals, ekf = residuals.signals, residuals.ekf
    nominal = residuals.nominal if reconfigured else ekf
    check_signals(signals, ekf)
    blind = signals.blind > 0
    predict_open_loop(residuals.predictor, ekf, signals, alarmed, only_ageing)
    for j in range(ekf.n_sensors):
        between = signals.on_time[j] and not signals.fresh[j] and nominal.adjustments.usable[j]
        residuals.whitened[j], residuals.used[j] = nominal.state.whitened[j], nominal.state.used[j]
        residuals.live[j] = residuals.used[j] or between
        residuals.readings[j] = ekf.sample.readings[j] if signals.fresh[j] and not blind else np.nan
        residuals.open_loop[j] = residuals.readings[j] - residuals.predictor.expected[j]
    _update_features(residuals, alarmed)
    return signals.stale or signals.empty or blind


@inline
def _update_features(residuals: Residuals, alarmed: bool) -> None:
    """A fault's direction says what it is, whatever its size. Faults that end alike often begin differently."""
    quick, steady, features, m = residuals.quick, residuals.steady, residuals.features, len(residuals.scale)
    quick_square = steady_square = _LEAST_SQUARE
    for j in range(m):
        scaled = residuals.open_loop[j] / residuals.scale[j]
        scaled = scaled if abs(scaled) < LARGEST else quick[j]
        quick[j] += _QUICK * (scaled - quick[j])
        steady[j] += _STEADY * (scaled - steady[j])
        quick_square, steady_square = quick_square + quick[j] ** 2, steady_square + steady[j] ** 2
    residuals.alarm_age = residuals.alarm_age + 1 if alarmed else 0
    quick_direction, steady_direction, early_direction = features[:m], features[m:], features[2 * m :]
    for j in range(m):
        quick_direction[j] = quick[j] / np.sqrt(quick_square)
        steady_direction[j] = steady[j] / np.sqrt(steady_square)
        early_direction[j] = steady_direction[j] if residuals.alarm_age <= _EARLY else early_direction[j]
    features[-1] = np.log(np.sqrt(steady_square))
