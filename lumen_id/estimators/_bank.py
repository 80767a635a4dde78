"""The hypotheses that a filter tests on its innovations, and adopting the ones that hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lumen_id.estimators._core import Core
from lumen_id.estimators._kernels import JUMP, MUFFLED, RAMP, SLOTS, STUCK, extrapolate
from lumen_id.estimators._record import Record
from lumen_id.models import Ports

DEFAULT_BAR = 15.0
HORIZON = 400  # samples after which an onset without evidence is forgotten
_TIERS = (2, 3, 8, 30, 120)  # the ages at which an onset enters the next tier


@dataclass(frozen=True)
class Hypothesis:
    """An event of some ``kind`` on the factor, output or command ``index``.

    Its size has a normal prior with this ``centre`` and ``spread``. ``sign`` is that of a plausible size,
    or 0 for either, and no size exceeds ``largest``.
    """

    kind: int
    index: int
    spread: float
    centre: float = 0.0
    sign: int = 0
    largest: float = np.inf


def health_hypotheses(ports: Ports, n_rates: int) -> list[Hypothesis]:
    """A jump in each health factor, and a sudden ramp in each of the first ``n_rates``."""
    found = []
    for index, channel in enumerate(ports.health):
        # A factor that is nominal at one end of its training range, such as a leak, moves only one way.
        below, above = channel.nominal - channel.low, channel.high - channel.nominal
        sign = int(below < 0.1 * above) - int(above < 0.1 * below)
        for kind in (JUMP, MUFFLED):
            found.append(Hypothesis(kind, index, 2 * channel.scale, sign=sign, largest=8 * channel.scale))
        if index < n_rates:
            found.append(
                Hypothesis(RAMP, index, 0.02 * channel.scale, sign=sign, largest=0.04 * channel.scale)
            )
    return found


class Bank(Record):
    """Hypothesis ``h`` owns columns ``h * SLOTS`` onward, one per onset. Valve hypotheses come last."""

    patience: float  # samples for which the evidence must stand before the filter adopts it
    first_valve: int
    temperature: np.ndarray  # divides differences in evidence: a constant, and a share of the largest
    status: (
        np.ndarray
    )  # the largest evidence over its bar, the belief in any event, and samples above the bar
    spike: np.ndarray  # the sensor whose reading was skipped or -1, and how many were far out
    tier: np.ndarray
    seen: np.ndarray
    # Per hypothesis.
    kinds: np.ndarray
    indices: np.ndarray
    precisions: np.ndarray
    centres: np.ndarray
    signs: np.ndarray
    largest: np.ndarray
    bars: np.ndarray  # the evidence that counts as an event
    best: np.ndarray
    victims: np.ndarray
    sizes: np.ndarray
    evidence: np.ndarray
    shares: np.ndarray
    # Per column.
    age: np.ndarray
    match: np.ndarray  # the sum of signature times innovation
    information: np.ndarray  # the sum of squared signatures
    excess: np.ndarray  # the sum of squared innovations, less its healthy mean
    fit: np.ndarray  # the part of that sum that the column explains
    anchor: np.ndarray  # the assumed position of a valve
    observed: np.ndarray
    drive: np.ndarray
    muffling: np.ndarray
    signatures: np.ndarray  # in single precision, which halves the cost of a step
    moved: np.ndarray
    raw: np.ndarray
    white: np.ndarray
    # The filter's matrices, in single precision.
    forward: np.ndarray
    direct: np.ndarray
    whitener: np.ndarray
    gain: np.ndarray
    # Per command.
    position_sensor: np.ndarray
    to_command: np.ndarray  # intercept and slope, from a position reading to the command that holds it
    position: np.ndarray
    sluggish: np.ndarray

    def __init__(
        self, core: Core, hypotheses: Sequence[Hypothesis], *, patience: float, horizon: int = HORIZON
    ) -> None:
        self.hypotheses, self.patience = list(hypotheses), float(patience)
        count, known = len(hypotheses), len(core.commands)
        self.kinds, self.indices, self.signs = (
            np.array([getattr(h, field) for h in hypotheses], np.int64) for field in ("kind", "index", "sign")
        )
        self.precisions = np.array([h.spread**-2.0 for h in hypotheses], np.float64)
        self.centres = np.array([h.centre for h in hypotheses], np.float64)
        self.largest = np.array([h.largest for h in hypotheses], np.float64)
        self.first_valve = int(np.sum(self.kinds < STUCK))
        self.temperature, self.status = np.array([1.5, 0.004]), np.zeros(3)
        self.tier = np.searchsorted(_TIERS, np.arange(horizon + 1), side="right").astype(np.int64)
        self.bars = np.full(count, DEFAULT_BAR)
        self.spike, self.seen, self.best, self.victims, self.age = (
            np.zeros(length, np.int64) for length in (2, SLOTS, count, count, count * SLOTS)
        )
        self.sizes, self.evidence, self.shares = (np.zeros(count) for _ in range(3))
        self.match, self.information, self.excess, self.fit, self.anchor, self.observed, self.drive = (
            np.zeros(count * SLOTS) for _ in range(7)
        )
        self.signatures, self.moved, self.raw, self.white = (
            np.zeros((len(like), count * SLOTS), np.float32)
            for like in (core.mean, core.moved, core.taps, core.taps)
        )
        self.forward, self.direct, self.whitener, self.gain = (
            np.zeros_like(like, np.float32) for like in (core.forward, core.direct, core.whitener, core.gain)
        )
        self.muffling = np.zeros(count * SLOTS)
        self.position_sensor, self.to_command = np.full(known, -1, np.int64), np.zeros((known, 2))
        self.position, self.sluggish = np.zeros(known), np.zeros(known)

    def clear(self, core: Core) -> None:
        """Forget all evidence, so that only onsets from now on count."""
        for array in (
            self.status,
            self.signatures,
            self.match,
            self.information,
            self.excess,
            self.fit,
            self.muffling,
        ):
            array.fill(0.0)
        self.evidence[:], self.age[:], self.spike[:] = 0.0, 0, (-1, 0)
        self.position[:] = self.sluggish[:] = core.past[np.arange(len(core.delays)), core.delays]
        valves = slice(self.first_valve * SLOTS, None)
        self.anchor[valves] = self.observed[valves] = np.repeat(
            self.position[self.indices[self.first_valve :]], SLOTS
        )

    def adopt(self, core: Core, shares: np.ndarray) -> None:
        """Move the filter to where the hypotheses put it, and reopen its covariance by their doubt."""
        chosen = np.flatnonzero(shares > 1e-6)
        columns, weights, sizes = self.best[chosen], shares[chosen], self.sizes[chosen]
        signatures = self.signatures[:, columns].astype(np.float64)
        shift = signatures @ (weights * sizes)
        # A size is known no better than the model holds over so large a change.
        doubt = 1 / (self.information[columns] + self.precisions[chosen]) + (0.05 * sizes) ** 2
        scatter = signatures * sizes - shift[:, None]
        core.covariance += (signatures * (weights * doubt)) @ signatures.T + (scatter * weights) @ scatter.T
        core.mean += shift
        core.shift[:], core.input_shift[:], core.flags[1] = 0.0, 0.0, 0
        for h, weight, size in zip(chosen, weights, sizes, strict=True):
            index = self.indices[h]
            if self.kinds[h] <= RAMP:  # a jump may be one of several, and a ramp may end
                core.covariance[index, index] += weight * (0.05 * shift[index]) ** 2
            if self.kinds[h] >= STUCK:
                core.applied[index] += weight * size * self.drive[self.best[h]]
            if self.kinds[h] == RAMP:
                core.covariance[core.rates + index, core.rates + index] += weight * (0.3 * size) ** 2
        self.clear(core)
        extrapolate(core.handle)
