"""A filter that its owner reconfigures, so that it goes on tracking a faulty plant."""

from collections.abc import Sequence

import numpy as np

from lumen_id.estimators._filter._bank import Bank, Hypothesis, Positions
from lumen_id.estimators._filter._filter import Filter
from lumen_id.estimators._filter._gate import WILD_READING

_SLOWEST = 1.3  # the largest slowness of an actuator. At 1, all of its command passes through the lag


class ReconfigurableFilter(Filter):
    """Others may read ``ekf`` and ``bank`` by name, also in compiled code. Only these methods change them."""

    def test(self, hypotheses: Sequence[Hypothesis], horizon: int, positions: Positions, pace: int) -> None:
        """Test these hypotheses from now on, and adopt none unasked."""
        self._load(Bank(self.ekf, hypotheses, np.inf, horizon, positions, pace))

    def set_thresholds(self, thresholds: np.ndarray) -> None:
        self.bank.thresholds[:] = thresholds

    def adopt(self, weights: np.ndarray | float) -> None:
        """Correct the estimate by the hypotheses, each with its probability times its weight."""
        self._adopt(self.bank.state.probabilities * weights)

    def adopt_one_of(self, allowed: np.ndarray) -> None:
        """Correct the estimate, given that one of the ``allowed`` hypotheses holds."""
        self.adopt(allowed / (self.bank.state.probabilities @ allowed or 1.0))

    def forget_evidence(self) -> None:
        """Let only onsets from now on count."""
        self._forget(self.bank, self.ekf)
        self.gate.state.kept = 0  # no rewind may bring it back

    def drop_sensor(self, sensor: int) -> None:
        self.ekf.adjustments.usable[sensor] = False

    def restore_sensor(self, sensor: int) -> None:
        self.ekf.adjustments.usable[sensor] = True

    def hold_actuator(self, command: int, position: float) -> None:
        self.ekf.adjustments.held[command] = position

    def release_actuator(self, command: int) -> None:
        self.ekf.adjustments.held[command] = np.nan

    def slow_actuator(self, command: int, more: float, rate: float) -> None:
        """Pass this much more of the command through a lag, which keeps the first ``rate`` given, per step."""
        slowness = self.ekf.adjustments.slowness
        if not slowness[command]:
            self.ekf.adjustments.lag_rate[command] = rate / self.bank.pace
        slowness[command] = min(max(slowness[command] + more, 0.0), _SLOWEST)

    def inflate_process_noise(self, factor: float) -> None:
        """Use this multiple of the nominal process noise."""
        self.ekf.adjustments.inflation = factor

    def allow_jump(self, variances: np.ndarray | float) -> None:
        """Use this further process noise on the factors."""
        self.ekf.adjustments.jump_variance[:] = variances

    def inflate_offsets(self, errors: np.ndarray) -> None:
        """Widen the covariance by these errors of the offsets, or by the outputs' scales if those are less."""
        rows = np.arange(self.ekf.offsets, self.ekf.rates)
        self.ekf.covariance[rows, rows] += np.minimum(np.abs(errors), self.ekf.output_scale) ** 2

    def shift_offsets(self, changes: np.ndarray) -> None:
        """Add these to the offsets."""
        self.ekf.state.mean[self.ekf.offsets : self.ekf.rates] += changes

    def inflate_factors(self, variances: np.ndarray) -> None:
        """Widen the covariance by these variances of the factors."""
        rows = np.arange(self.ekf.n_factors)
        self.ekf.covariance[rows, rows] += variances

    def tell_factors(self, values: np.ndarray) -> None:
        """Set the last factors, which are measured and have no variance. A start takes them too."""
        known = slice(self.ekf.n_factors - len(values), self.ekf.n_factors)
        self.ekf.state.mean[known] = self.ekf.noise.health_mean[known] = values

    def inflate_state(self, command: int, error: float) -> None:
        """Widen the covariance by what this error in a command does to the model's state in one step."""
        ekf, rows = self.ekf, slice(self.ekf.n_factors, self.ekf.offsets)
        effect = error * ekf.state.jacobian[: ekf.order, ekf.order + command]
        ekf.covariance[rows, rows] += np.outer(effect, effect)

    def move_to(self, health: np.ndarray, state: np.ndarray, offsets: np.ndarray, health_std: float) -> None:
        """Go on from this estimate, without trends or slow actuators. ``health_std`` is added, in scales."""
        ekf, factors = self.ekf, np.arange(self.ekf.n_factors)
        parts = health[factors], state[: ekf.order], offsets, np.zeros(ekf.n_rates)
        ekf.state.mean[: ekf.rates + ekf.n_rates], ekf.adjustments.slowness[:] = np.concatenate(parts), 0.0
        ekf.covariance[factors, factors] += (health_std * ekf.scale[factors]) ** 2
        self.adopt(0.0)

    def pin_slow_states(self, values: np.ndarray | None) -> np.ndarray:
        """Return the factors, offsets and rates, after setting them to ``values`` if there are any."""
        ekf, mean = self.ekf, self.ekf.state.mean
        rows = np.r_[: ekf.n_factors, ekf.offsets : ekf.rates + ekf.n_rates]
        mean[rows] = mean[rows] if values is None else values
        return mean[rows]

    def snapshot(self) -> list[np.ndarray]:
        """All that `restore` needs. The evidence for the hypotheses is no part of it."""
        return [memory.copy() for memory in self._memories()]

    def restore(self, snapshot: list[np.ndarray]) -> None:
        """Go on from a snapshot of a filter with the same model and options."""
        for memory, values in zip(self._memories(), snapshot, strict=True):
            memory[:] = values
        self.gate.state.kept, self._running = 0, self.ekf.state.samples > 0

    def _memories(self) -> list[np.ndarray]:
        return [r.memory for r in (self.ekf.sample, self.ekf.adjustments, self.ekf.state, self.gate.state)]

    @property
    def now(self) -> int:
        """The number of the last sample, counted from the filter's start."""
        return self.ekf.state.samples - 1

    def asked(self, command: int) -> float:
        """The command that is due now, after its dead time."""
        return self.ekf.state.past.item(command, self.ekf.delays.item(command))

    def sensitivity(self, factor: int) -> float:
        """How strongly a factor moves the model's state and outputs just now, in their scales."""
        slopes = self.ekf.state.jacobian[:, self.ekf.columns[factor]]
        return float(np.linalg.norm(slopes / self.ekf.scale[self.ekf.n_factors : self.ekf.rates]))

    def plausible(self) -> np.ndarray:
        """Which readings are neither missing nor wild, even if the filter is waiting and uses none."""
        return np.abs(self.ekf.sample.readings - self.outputs) < WILD_READING * self.ekf.output_scale
