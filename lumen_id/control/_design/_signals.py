"""Which of a log's other channels a controller uses: as sensors, or as the health factors of a simulator."""

import numpy as np
from scipy.signal import lfilter

from lumen_id.control._design._specification import Specification
from lumen_id.datasets import Runs, channel_matrix, channels_with_role, has_channel
from lumen_id.datasets.internal import noise_of
from lumen_id.models.internal import held

_RUNS, _SAMPLES = 24, 24_000  # the most that are looked at
_LAGS = (1, 3, 9, 27, 81, 243)  # samples: first-order lags, which together can mimic a plant's response
_MOST_OUTPUTS, _MOST_FACTORS = 14, 6  # beyond these, a fit and a step take long
_EXPLAINED = 0.5  # of a sensor's variance, by the inputs
_FREE = 0.2  # of a health factor's variance: the least that they leave unexplained
_NOISE_FREE = 1e-4  # of a channel's spread: less noise than this is rounding
_INFLUENCE = (
    0.25  # of what the inputs leave unexplained in some sensor: the share that a health factor explains
)
_WILD = 8.0  # spreads from the median, at which a reading is clipped


def choose_signals(runs: Runs, asked: Specification) -> tuple[list[str], list[str]]:
    """The model's outputs and health inputs. What the task names is taken, and the rest goes by evidence.

    A sensor answers the inputs, and is noisy if a tracked one is. So a set point or a counter is none. A health
    factor is free of noise, moves less than the inputs, does not answer them, and explains a sensor. Were a channel
    that answers a command taken for one, it would get that command's gain.
    """
    sample = [runs[k] for k in np.unique(np.linspace(0, len(runs) - 1, _RUNS).round().astype(int))]
    sample = [run.isel(time=slice(_SAMPLES // len(sample))) for run in sample]
    inputs, outputs = (
        [*asked.task.command_names, *asked.disturbances],
        [*asked.watched, *(asked.sensors or ())],
    )
    outputs, health = list(dict.fromkeys(outputs)), list(asked.health or ())
    sensors, truths = (channels_with_role(sample[0], role) for role in ("sensor", "truth"))
    others = [
        name
        for name in (*sensors, *(name for name in truths if not name.endswith(("_true", "_clean"))))
        if name not in (*inputs, *outputs, *health)
        and sample[0][name].dtype.kind in "fiu"
        and all(has_channel(run, name) for run in runs.lazily())
    ]
    names = [*inputs, *outputs, *health, *others]
    table = np.vstack(
        [held(np.where(np.isfinite(x := channel_matrix(run, names)), x, np.nan)) for run in sample]
    )
    ends = np.cumsum([run.sizes["time"] for run in sample])[:-1]
    signals = {
        name: own
        for name, values in zip(names, table.T, strict=True)
        if (own := _standard(values)) is not None
    }

    def unexplained(targets: list[str], causes: list[str]) -> np.ndarray:
        known = [signals[name] for name in causes if name in signals]
        return _unexplained(np.transpose([signals[name] for name in targets]), known, ends)

    others, measured = ([name for name in group if name in signals] for group in (others, outputs))
    if not (others and measured):
        return outputs, health
    noisy = {name for name, values in signals.items() if noise_of(values) > _NOISE_FREE}
    exact = set(others) - noisy if noisy & set(measured) else set(truths)  # these are no measurements
    if asked.health is None:
        left = dict(zip(others, unexplained(others, inputs), strict=True))
        targets = [name for name in (*measured, *others) if name not in exact]
        causes = [signals[name] for name in inputs if name in signals]
        candidates = [
            name
            for name in others
            if name in exact and left[name] > _FREE and _moves_alone(signals[name], causes, ends)
        ]
        while candidates and len(health) < _MOST_FACTORS:  # forward selection
            before = unexplained(targets, [*inputs, *health])
            gains = [
                (1 - unexplained(targets, [*inputs, *health, name]) / before).max() for name in candidates
            ]
            if max(gains) < _INFLUENCE:
                break
            health.append(candidates.pop(int(np.argmax(gains))))
    others = [name for name in others if name in sensors and name not in exact]
    if asked.sensors is None and others:
        left = dict(zip(others, unexplained(others, [*inputs, *health]), strict=True))
        best = sorted(others, key=left.__getitem__)[: max(_MOST_OUTPUTS - len(outputs), 0)]
        outputs += [name for name in others if name in best and left[name] < 1 - _EXPLAINED]
    return outputs, health


def _moves_alone(values: np.ndarray, causes: list[np.ndarray], ends: np.ndarray) -> bool:
    """Whether it travels less within the runs than the busiest cause does, and its changes do not follow theirs."""

    def changes(signal: np.ndarray) -> np.ndarray:
        return np.concatenate([np.diff(run, prepend=run[0]) for run in np.split(signal, ends)])

    own, moves = changes(values), [changes(cause) for cause in causes]
    if np.abs(own).sum() > max((np.abs(move).sum() for move in moves), default=0):
        return False
    # A ramp through a whole run is taken out, since among few runs a regression would explain it by chance.
    own = np.concatenate([run - run.mean() for run in np.split(own, ends)])
    return not own.any() or bool(_unexplained(own[:, None], moves, ends)[0] > (1 - _EXPLAINED) * own.var())


def _standard(values: np.ndarray) -> np.ndarray | None:
    """With unit variance. None if it is constant, or absent from a whole run."""
    if not (np.isfinite(values).all() and np.ptp(values) > 0):
        return None
    low, middle, high = np.percentile(values, [2.5, 50, 97.5])
    values = np.clip(values - middle, *(_WILD * ((high - low) / 4 or np.ptp(values)) * np.array([-1, 1])))
    return (values - values.mean()) / values.std()


def _unexplained(targets: np.ndarray, causes: list[np.ndarray], ends: np.ndarray) -> np.ndarray:
    """The share of each target's variance that a regression on lags of the causes, and their squares, leaves."""
    columns = [np.ones(len(targets))]
    for cause in causes:
        for pole in np.exp(-1 / np.array(_LAGS)):
            parts = [run[0] + lfilter([1 - pole], [1, -pole], run - run[0]) for run in np.split(cause, ends)]
            columns += [lagged := np.concatenate(parts), lagged**2]
    regressors = np.transpose(columns)
    freedom = max(1 - len(columns) / len(targets), np.finfo(float).eps)
    return (targets - regressors @ np.linalg.lstsq(regressors, targets)[0]).var(axis=0) / freedom
