"""The hypotheses that a filter tests on its innovations, and adopting the ones that hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lumen_id._compiled import VECTOR, Record, address, padded
from lumen_id.estimators._filter._bank_kernels import JUMP, MUFFLED, PANEL, RAMP, SENSOR, SLOTS, VALVE
from lumen_id.estimators._filter._core import Core
from lumen_id.estimators._filter._kernels import extrapolate
from lumen_id.estimators._filter._start import forget
from lumen_id.models import Ports

DEFAULT_BAR = 15.0
HORIZON = 400  # samples after which an onset without evidence is forgotten
_TIERS = (2, 3, 8, 30, 120)  # the ages at which an onset enters the next tier


@dataclass(frozen=True)
class Hypothesis:
    """An event of some ``kind`` on the factor, output or command ``index``.

    Its size has a normal prior with this ``centre`` and ``spread``. ``sign`` is that of a plausible size,
    or 0 for either, and no size exceeds ``largest``.

    Attributes:
        effect: On a sensor or a valve, ``effect(signal, age, memory)`` is the error per unit of size.
        recall: If it needs a memory, ``recall(signal, measured, age, memory)`` is that at the next sample.
        holds: Whether it holds a valve still. Once the valve is held, it stands for the release.
    """

    kind: int
    index: int
    spread: float
    centre: float = 0.0
    sign: int = 0
    largest: float = np.inf
    effect: Callable[[float, float, float], float] | None = None
    recall: Callable[[float, float, float, float], float] | None = None
    holds: bool = False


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
    """Hypothesis ``h`` owns columns ``h * SLOTS`` onward, one per onset.

    The hypotheses on health come first, then those on sensors, then those on valves.
    """

    _local = ("effects", "recalls", "estimate")

    patience: float  # samples for which the evidence must stand before the filter adopts it
    first_sensor: int
    first_valve: int
    status: (
        np.ndarray
    )  # the largest evidence over its bar, the belief in any event, and samples above the bar
    estimate: np.ndarray  # as in `Core`
    checkpoint: np.ndarray
    tier: np.ndarray
    # Per hypothesis.
    kinds: np.ndarray
    indices: np.ndarray
    signs: np.ndarray
    holds: np.ndarray
    effects: np.ndarray  # addresses, or 0
    recalls: np.ndarray
    seeds: np.ndarray  # the memory of the next new column
    bars: np.ndarray  # the evidence that counts as an event
    best: np.ndarray
    victims: np.ndarray
    sizes: np.ndarray
    evidence: np.ndarray
    shares: np.ndarray
    # Per column.
    precisions: np.ndarray
    centres: np.ndarray
    largest: np.ndarray
    age: np.ndarray
    match: np.ndarray  # the sum of signature times innovation
    information: np.ndarray  # the sum of squared signatures
    excess: np.ndarray  # the sum of squared innovations, less its healthy mean
    fit: np.ndarray  # the part of that sum that the column explains
    estimates: np.ndarray  # of the size
    recalled: np.ndarray  # the fault's memory, such as the position of a valve
    upcoming: np.ndarray  # that at the next sample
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

    def __init__(
        self, core: Core, hypotheses: Sequence[Hypothesis], *, patience: float, horizon: int = HORIZON
    ) -> None:
        self.core, self.hypotheses, self.patience = core, list(hypotheses), float(patience)
        count, known = len(hypotheses), len(core.commands)
        self.kinds, self.indices, self.signs, self.holds = (
            np.array([getattr(h, field) for h in hypotheses], np.int64)
            for field in ("kind", "index", "sign", "holds")
        )
        spreads, self.centres, self.largest = (
            np.array([getattr(h, field) for h in hypotheses], np.float64).repeat(SLOTS)
            for field in ("spread", "centre", "largest")
        )
        self.precisions, self.on_health = spreads**-2.0, self.kinds < SENSOR
        self.first_sensor, self.first_valve = (int(np.sum(self.kinds < kind)) for kind in (SENSOR, VALVE))
        self.tier = np.searchsorted(_TIERS, np.arange(horizon + 1), side="right").astype(np.int64)
        self.bars = np.full(count, DEFAULT_BAR)
        self.position_sensor, self.to_command = np.full(known, -1, np.int64), np.zeros((known, 2))
        width = padded(count * SLOTS, VECTOR // 2)
        singles = {name: getattr(core, name).shape for name in ("forward", "direct", "whitener", "gain")}
        singles |= {"signatures": (len(core.mean), width), "moved": (len(core.moved), width)}
        self.allocate(
            {
                np.float64: {
                    "status": 3,
                    "seeds sizes evidence shares": count,
                    "match information excess fit estimates recalled upcoming drive muffling": count * SLOTS,
                },
                np.float32: singles | {"raw white": (len(core.taps), min(width, PANEL * SLOTS))},
                np.int64: {"best victims": count, "age": count * SLOTS},
            }
        )
        self.checkpoint = np.zeros_like(self.words_before())

    def _bind(self) -> None:
        self.estimate = self.words_before()
        self.effects = np.array([address(h.effect) for h in self.hypotheses], np.int64)
        self.recalls = np.array([address(h.recall) for h in self.hypotheses], np.int64)

    def on_sensor(self, sensor: int) -> np.ndarray:
        """Which hypotheses are about this sensor."""
        return (self.kinds == SENSOR) & (self.indices == sensor)

    def clear(self) -> None:
        """Forget all evidence, so that only onsets from now on count."""
        forget(self.core.handle, self.handle)
        self.core.gate.keep_estimate()

    def adopt(self, shares: np.ndarray) -> None:
        """Move the filter to where the hypotheses put it, and reopen its covariance by their doubt."""
        core, covariance, chosen = self.core, self.core.covariance, np.flatnonzero(shares > 1e-6)
        columns, weights, sizes = self.best[chosen], shares[chosen], self.sizes[chosen]
        signatures = self.signatures[:, columns].astype(np.float64)
        shift = signatures @ (weights * sizes)
        # A size is known no better than the model holds over so large a change.
        doubt = 1 / (self.information[columns] + self.precisions[columns]) + (0.05 * sizes) ** 2
        scatter = signatures * sizes - shift[:, None]
        covariance += (signatures * (weights * doubt)) @ signatures.T + (scatter * weights) @ scatter.T
        core.mean += shift
        core.shift[:], core.input_shift[:], core.flags[1] = 0.0, 0.0, 0
        for h, weight, size in zip(chosen.tolist(), weights.tolist(), sizes.tolist(), strict=True):
            kind, index = self.hypotheses[h].kind, self.hypotheses[h].index
            if kind < SENSOR:  # a jump may be one of several, and a ramp may end
                covariance[index, index] += weight * (0.05 * shift[index]) ** 2
            if kind == VALVE:
                core.applied[index] += weight * size * self.drive[self.best[h]]
            if kind == RAMP:
                covariance[core.rates + index, core.rates + index] += weight * (0.3 * size) ** 2
        self.clear()
        extrapolate(core.handle)
