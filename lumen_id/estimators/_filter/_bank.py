"""The hypotheses that a filter tests on its innovations, and the records of those tests. `_glr` has the equations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from lumen_id._compiled import VECTOR, Record, address, array, padded, variable
from lumen_id.estimators._filter._records import Ekf
from lumen_id.models import Channel, Ports

HORIZON = 400  # steps after which an onset without evidence is forgotten
SLOTS = 7  # onsets followed per hypothesis
PANEL = 32  # hypotheses that are updated together, so that their columns stay in the processor's cache
_TIERS = (2, 3, 8, 30, 120)  # the ages at which an onset enters the next tier
_THRESHOLD = 15.0  # the log Bayes factor that counts as an event, unless it is calibrated
_JUMP_STD, _LARGEST_JUMP = 2.0, 8.0  # in a factor's scales
_RAMP_STD, _LARGEST_RAMP = 0.02, 0.04  # the same per step
_ONE_SIDED = 0.1  # a factor that is nominal this near an end of its range, as a leak is, moves only one way

# Per command: its position sensor or -1, and the intercept and slope from that reading to the command.
Positions = tuple[np.ndarray, np.ndarray]


class Event(IntEnum):
    """Where a hypothesis acts. The first three change a health factor.

    A model fitted on slowly changing health may let it reach outputs at once that really take time. In a lagged
    jump that feedthrough is cancelled at first, and then fades in.
    """

    JUMP, LAGGED_JUMP, RAMP, SENSOR, VALVE = range(5)


@dataclass(frozen=True)
class Hypothesis:
    """An ``event`` on the factor, output or command ``index``.

    Its size has a normal prior with this ``mean`` and ``std``. ``sign`` is that of a plausible size,
    or 0 for either, and no size exceeds ``largest``.

    Attributes:
        effect: On a sensor or a valve, ``effect(signal, age, memory)`` is the error per unit of size.
        recall: If it needs a memory, ``recall(signal, measured, age, memory)`` is that at the next sample.
        holds: Whether it holds a valve still. Once the valve is held, it stands for the release.
        weight: Its prior probability, against 1 for others.
        lags: Whether its memory is a lag, which `recall` moves by a whole step of the bank's ``pace``.
    """

    event: Event
    index: int
    std: float
    mean: float = 0.0
    sign: int = 0
    largest: float = np.inf
    effect: Callable[[float, float, float], float] | None = None
    recall: Callable[[float, float, float, float], float] | None = None
    holds: bool = False
    weight: float = 1.0
    lags: bool = False


def plausible_sign(factor: Channel) -> int:
    """That of a change in this factor, or 0 for either."""
    below, above = factor.nominal - factor.low, factor.high - factor.nominal
    return int(below < _ONE_SIDED * above) - int(above < _ONE_SIDED * below)


def health_hypotheses(ports: Ports, n_rates: int, pace: int = 1) -> list[Hypothesis]:
    """A jump in each health factor, and a sudden ramp in each of the first ``n_rates``."""
    found = []
    for index, channel in enumerate(ports.health):
        sign, scale = plausible_sign(channel), channel.scale
        for event in (Event.JUMP, Event.LAGGED_JUMP):
            found.append(Hypothesis(event, index, _JUMP_STD * scale, 0.0, sign, _LARGEST_JUMP * scale))
        if index < n_rates:
            found.append(
                Hypothesis(
                    Event.RAMP, index, _RAMP_STD * scale / pace, 0.0, sign, _LARGEST_RAMP * scale / pace
                )
            )
    return found


class BankState(Record):
    score: float = variable(0.0)  # the largest evidence over its threshold
    belief: float = variable(0.0)  # that there is any event, from 0 to 1
    standing: int = variable(0)  # samples in a row with a score above 1
    evidence: np.ndarray = array("hypotheses")  # the log Bayes factor against no event
    probabilities: np.ndarray = array("hypotheses")  # given that there is an event
    best: np.ndarray = array("hypotheses", dtype=np.int64)  # the column of the likeliest onset
    sizes: np.ndarray = array("hypotheses")  # at that onset
    first_recalled: np.ndarray = array("hypotheses")  # the memory of the next new column
    age: np.ndarray = array("columns", dtype=np.int64)  # samples since the onset
    correlation: np.ndarray = array("columns")  # the sum of signature times innovation
    information: np.ndarray = array("columns")  # the sum of squared signatures
    excess: np.ndarray = array("columns")  # the sum of squared innovations, less its healthy mean
    statistic: np.ndarray = array("columns")  # the GLR statistic: the part of that sum that is explained
    recalled: np.ndarray = array("columns")  # the fault's memory, such as the position of a valve
    next_recalled: np.ndarray = array("columns")
    valve_error: np.ndarray = array("columns")  # per unit of size, from where the filter has the valve
    cancelled: np.ndarray = array("columns")  # the share of a lagged jump's feedthrough that is yet to come
    signatures: np.ndarray = array("size", "width", dtype=np.float32)  # which halves the cost of a step


class BankScratch(Record):
    renewed: np.ndarray = array("hypotheses", dtype=np.int64)  # the column that begins at this sample
    sizes: np.ndarray = array("columns")
    stored_rows: np.ndarray = array("stored", "width", dtype=np.float32)
    raw: np.ndarray = array("sensors", "panel", dtype=np.float32)  # the signatures in the innovations
    white: np.ndarray = array("sensors", "panel", dtype=np.float32)
    # The filter's matrices, in single precision.
    forward: np.ndarray = array("stored", "modelled", dtype=np.float32)
    direct: np.ndarray = array("prompt", "modelled", dtype=np.float32)
    whitener: np.ndarray = array("sensors", "padded_sensors", dtype=np.float32)
    gain: np.ndarray = array("sensors", "padded_size", dtype=np.float32)


class Bank(Record):
    """The settings of a bank of GLR tests, and its other records.

    The hypotheses on health come first, then those on sensors, then those on valves. Hypothesis ``h`` owns
    columns ``h * SLOTS`` onward, one per onset. Its times are in steps of ``pace`` samples.
    """

    _local = ("effects", "recalls")

    patience: float  # samples for which the evidence must stand before the filter adopts it
    pace: int
    first_sensor: int
    first_valve: int
    tier: np.ndarray  # by age
    # Per hypothesis.
    events: np.ndarray
    indices: np.ndarray
    signs: np.ndarray
    holds: np.ndarray
    weights: np.ndarray
    lags: np.ndarray
    effects: np.ndarray  # addresses, or 0
    recalls: np.ndarray
    thresholds: np.ndarray  # of the evidence
    # The prior of the size, per column.
    precisions: np.ndarray
    means: np.ndarray
    largest: np.ndarray
    # The `Positions`.
    position_sensors: np.ndarray
    intercepts: np.ndarray
    slopes: np.ndarray
    state: BankState
    checkpoint: np.ndarray  # as in `Ekf`
    scratch: BankScratch

    def __init__(
        self,
        ekf: Ekf,
        hypotheses: Sequence[Hypothesis],
        patience: float,
        horizon: int,
        positions: Positions,
        pace: int = 1,
    ) -> None:
        def gather(field: str, kind: type = np.int64) -> np.ndarray:
            return np.array([getattr(hypothesis, field) for hypothesis in hypotheses], kind)

        self.hypotheses, self.patience, count = list(hypotheses), float(patience), len(hypotheses)
        self.events, self.indices, self.signs, self.holds = map(gather, ("event", "index", "sign", "holds"))
        std, self.means, self.largest = (gather(n, float).repeat(SLOTS) for n in ("std", "mean", "largest"))
        self.precisions, self.on_health = std**-2.0, self.events < Event.SENSOR
        self.first_sensor, self.first_valve = int(self.on_health.sum()), int(sum(self.events < Event.VALVE))
        self.tier = np.searchsorted(pace * np.array(_TIERS), np.arange(horizon + 1), side="right").astype(
            np.int64
        )
        self.thresholds, self.weights = np.full(count, _THRESHOLD), gather("weight", float)
        self.pace, self.lags = int(pace), gather("lags")
        sensors, lines = positions
        self.position_sensors, (self.intercepts, self.slopes) = sensors.astype(np.int64), lines.T.copy()
        width = padded(count * SLOTS, VECTOR // 2)
        sizes = ekf.sizes | {"hypotheses": count, "columns": count * SLOTS, "width": width}
        self.state, self.scratch = BankState(**sizes), BankScratch(**sizes, panel=min(width, PANEL * SLOTS))
        self.checkpoint = self.state.memory.copy()

    def _bind(self) -> None:
        self.effects = np.array([address(h.effect) for h in self.hypotheses], np.int64)
        self.recalls = np.array([address(h.recall) for h in self.hypotheses], np.int64)

    def on_sensor(self, sensor: int) -> np.ndarray:
        """Which hypotheses are about this sensor."""
        return (self.events == Event.SENSOR.value) & (self.indices == sensor)
