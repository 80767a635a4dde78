"""The settings, state and scratch space of one extended Kalman filter. `_ekf` has its equations."""

import numpy as np

from lumen_id._compiled import BLOCK, Record, array, padded, variable
from lumen_id.estimators._filter._noise import RATE_DECAY, RATE_START, Noise
from lumen_id.models import Kernel, Model

FLOOR = 1e-12  # variance added at each step, in squared scales, to keep the covariance definite
SLOW_LAG = 0.15  # share of the remaining way that a slow valve covers per sample, unless it is given
_CEILING = 3.0  # scales: the largest standard deviation of a factor that the data do not show
_ESTIMATES = ("state", "offsets", "outputs", "health", "health_std")


class Sample(Record):
    """The present sample, and what the gate made of it."""

    commands: np.ndarray = array("inputs")  # as given, followed by any health that is not estimated
    readings: np.ndarray = array("sensors")
    inputs: np.ndarray = array("inputs")  # the last commands that were accepted
    input_variances: np.ndarray = array("inputs")  # of their error, as white noise
    command_gaps: np.ndarray = array("inputs", dtype=np.int64)  # samples since each was last accepted
    usual_gaps: np.ndarray = array("inputs", dtype=np.int64)  # the gap before, as at a lower logging rate
    verdicts: np.ndarray = array("sensors", dtype=np.int64)
    outliers: np.ndarray = array("sensors", dtype=np.int64)  # readings in a row that were held back


class Adjustments(Record):
    """How the filter departs from its nominal model and noise. A rewind leaves these as they are."""

    usable: np.ndarray = array("sensors", dtype=np.bool_, initial=True)
    held: np.ndarray = array("inputs", initial=np.nan)  # where an actuator is stuck
    slowness: np.ndarray = array("inputs")  # 0 follows the command, and 1 follows `EkfState.lagged`
    lag_rate: np.ndarray = array("inputs", initial=SLOW_LAG)  # at which that follows the command
    jump_variance: np.ndarray = array("factors")  # further process noise on the factors
    novelty: float = variable(1.0)  # a factor on the process noise, outside the training region
    inflation: float = variable(1.0)  # another, for a faulty plant


class EkfState(Record):
    """All that one half of a step hands to the next. Matrices are padded with zeros to whole blocks."""

    samples: int = variable(0)
    mean: np.ndarray = array("size")
    covariance: np.ndarray = array("padded_size", "padded_size")
    # From the mean to the best estimate, which allows for the events that the GLR bank suspects.
    corrected: bool = variable(False)
    correction: np.ndarray = array("size")
    input_correction: np.ndarray = array("inputs")
    # The known inputs.
    past: np.ndarray = array("inputs", "lags")  # by age in samples
    past_variance: np.ndarray = array("inputs", "lags")
    lagged: np.ndarray = array("inputs")  # where a slow actuator would be
    applied: np.ndarray = array("inputs")  # after the dead time and any fault
    recent_commands: np.ndarray = array("commands")  # their moving average
    # The delay lines of the sensors, which are rings.
    taps: np.ndarray = array("sensors", dtype=np.int64)  # the entry that is measured now, or -1
    targets: np.ndarray = array("stored", dtype=np.int64)  # where the time update stores `Ekf.sources`
    # The model at the best estimate `z`, and its first-order `value` at the mean.
    z: np.ndarray = array("arguments")
    out: np.ndarray = array("results")
    jacobian: np.ndarray = array("results", "arguments")
    value: np.ndarray = array("results")
    forward: np.ndarray = array("stored", "modelled")  # the model's part of the transition matrix F
    direct: np.ndarray = array("prompt", "modelled")  # and of the observation matrix H
    n_shared: int = variable(0)
    shared: np.ndarray = array("modelled", dtype=np.int64)  # columns of `direct` with several entries
    n_lone: int = variable(0)
    lone_rows: np.ndarray = array("modelled", dtype=np.int64)  # the entries that are alone in their column
    lone_columns: np.ndarray = array("modelled", dtype=np.int64)
    # The noise that depends on the signals.
    noise_level: float = variable(0.0)  # the factor on `Noise.process`
    input_noise: np.ndarray = array("commands")  # and those on `Noise.stirred`
    squared_rates: np.ndarray = array("sensors")  # of the outputs per sample, smoothed
    # The measurement update.
    expected: np.ndarray = array("sensors")  # the readings at the mean
    outputs: np.ndarray = array("sensors")  # and at the best estimate
    innovations: np.ndarray = array("sensors")
    innovation_std: np.ndarray = array("sensors")
    innovation_covariance: np.ndarray = array("sensors", "padded_sensors")  # S, until it is factored in place
    cross_covariance: np.ndarray = array("padded_sensors", "padded_size")  # H P
    used: np.ndarray = array("sensors", dtype=np.bool_)
    recent_nis: np.ndarray = array("sensors")  # the normalised innovation squared, smoothed
    whitener: np.ndarray = array("sensors", "padded_sensors")  # the inverse of S's Cholesky factor
    whitened: np.ndarray = array("sensors")
    gain: np.ndarray = array("sensors", "padded_size")  # transposed, per whitened innovation


class EkfScratch(Record):
    model: np.ndarray = array("work")
    offset_from_z: np.ndarray = array("arguments")
    distances: np.ndarray = array("prototypes")
    noise_weights: np.ndarray = array("noise_terms")
    process_noise: np.ndarray = array("noise_entries")
    stored_rows: np.ndarray = array("stored", "padded_size")
    transposed_cross: np.ndarray = array("padded_size", "padded_sensors")
    output_correction: np.ndarray = array("sensors", 1)
    per_state: np.ndarray = array("size")
    per_sensor: np.ndarray = array("sensors")


class Report(Record):
    """The best estimate after a sample, with the fields of a `Trace`. Those are parts of ``values``."""

    _local = (*_ESTIMATES, "innovations", "whitened", "verdicts", "command_gaps")

    values: np.ndarray = array("length")
    health_covariance: np.ndarray = array("health", "health")
    state: np.ndarray
    offsets: np.ndarray
    outputs: np.ndarray
    innovations: np.ndarray
    whitened: np.ndarray
    health: np.ndarray
    health_std: np.ndarray
    verdicts: np.ndarray
    command_gaps: np.ndarray

    def __init__(self, model: Model) -> None:
        ports = model.ports
        lengths = dict.fromkeys(self._local, len(ports.outputs))
        lengths |= dict.fromkeys(("health", "health_std"), len(ports.health))
        lengths |= {"state": model.delay_lines[-1], "command_gaps": len(ports.commands)}
        self._ends = np.cumsum(list(lengths.values()))
        super().__init__(length=self._ends[-1], health=len(ports.health))
        self._bind()

    def _bind(self) -> None:
        vars(self).update(self.split(self.values))

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """The fields of ``values``, which may have a row for each sample."""
        return dict(zip(self._local, np.split(values, self._ends[:-1], axis=-1), strict=True))


class EkfNoise(Record):
    """A `Noise` as the equations take it, and the prior of the factors."""

    sensor: np.ndarray
    sensor_relative: np.ndarray
    sensor_motion: np.ndarray
    process: np.ndarray  # flattened: `Noise.process`, then one for each command or one for all
    walk: np.ndarray  # a further variance per sample, for each entry of the state
    decay: np.ndarray  # of the offsets and rates
    region: np.ndarray  # the training region, as `prototypes` gives it
    ceiling: np.ndarray  # of each factor's variance
    health_mean: np.ndarray
    health_start: np.ndarray
    offset_start: np.ndarray
    rate_start: np.ndarray

    def __init__(self, noise: Noise, ekf: "Ekf") -> None:
        p, q = ekf.n_factors, ekf.n_rates
        for name in ("sensor", "sensor_relative", "sensor_motion", "offset_start", "rate_start"):
            setattr(self, name, np.array(getattr(noise, name), np.float64, order="C"))
        by_command = noise.stirred[:1] if (noise.stirred == noise.stirred[:1]).all() else noise.stirred
        self.process = np.array([noise.process, *by_command], np.float64).reshape(-1, noise.process.size)
        self.walk = FLOOR * ekf.scale**2
        self.walk[:p] += noise.health_walk[:p]
        self.walk[ekf.rates : ekf.rates + q] += noise.rate_walk[:q]
        self.decay = np.concatenate([noise.offset_decay, np.full(q, RATE_DECAY)])
        self.region = np.array(noise.familiar, np.float64, order="C")
        self.health_mean = ekf.nominal[ekf.columns[:p]]
        self.health_start = np.array(noise.health_start[:p], np.float64)
        self.ceiling = np.maximum(self.health_start, (_CEILING * ekf.scale[:p]) ** 2)


class Ekf(Record):
    """A filter's settings, and its other records.

    Its state vector is: factors, the model's state, offsets, the factors' rates, the sensors' delay lines.
    """

    _local = ("kernel",)

    kernel: Kernel
    feedback: bool
    order: int
    n_factors: int  # health inputs that are estimated
    n_rates: int
    n_commands: int
    n_sensors: int
    offsets: int  # where the offsets start in the state vector
    rates: int
    lines: np.ndarray  # where each delay line starts, and the last one ends
    delays: np.ndarray  # of the known inputs
    columns: np.ndarray  # where the factors and the model's state are among the model's arguments
    sources: np.ndarray  # the model's results that are stored: its state, and the delayed outputs
    prompt: np.ndarray  # the outputs without delay
    every: np.ndarray  # 0, 1, 2, ...
    nominal: np.ndarray  # of the model's arguments
    scale: np.ndarray  # of the state vector
    input_scale: np.ndarray
    output_scale: np.ndarray
    noise: EkfNoise
    adjustments: Adjustments
    sample: Sample
    state: EkfState
    checkpoint: np.ndarray  # a copy of the state's memory, from when a reading was first held back
    scratch: EkfScratch
    report: Report

    def __init__(self, model: Model, noise: Noise, *, estimate_health: bool, feedback: bool) -> None:
        ports, n, m = model.ports, model.order, len(model.ports.outputs)
        self.model, self.feedback, self.order = model, bool(feedback), n
        self.n_commands, self.n_sensors = len(ports.commands), m
        p = self.n_factors = len(ports.health) * estimate_health
        trending = np.flatnonzero((noise.rate_start + noise.rate_walk)[:p] > 0)
        q = self.n_rates = int(trending[-1]) + 1 if len(trending) else 0
        known, lags = len(ports.inputs) - p, ports.outputs.delays
        self.offsets, self.rates = p + n, p + n + m
        self.lines, self.delays = np.cumsum([self.rates + q, *lags]), ports.inputs.delays[:known]
        self.columns = np.r_[n + known : n + known + p, :n]
        self.sources, self.prompt = np.r_[:n, n + np.flatnonzero(lags)], np.flatnonzero(lags == 0)
        self.every = np.arange(self.lines[-1] + known + 1)
        self.nominal = np.concatenate([model.state_nominal, ports.inputs.array("nominal")])
        self.input_scale, self.output_scale = ports.inputs.array("scale"), ports.outputs.array("scale")
        health, lines = self.input_scale[known:], np.repeat(self.output_scale, lags)
        self.scale = np.r_[health, model.state_scale, self.output_scale, RATE_START * health[:q], lines]
        self.noise, self.report = EkfNoise(noise, self), Report(model)

        sizes = {"inputs": known, "commands": self.n_commands, "sensors": m, "factors": p, "modelled": p + n}
        sizes |= {"size": len(self.scale), "stored": len(self.sources), "prompt": len(self.prompt)}
        sizes |= {"padded_size": padded(len(self.scale), BLOCK), "padded_sensors": padded(m, BLOCK)}
        sizes |= {"arguments": len(self.nominal), "results": n + m, "lags": self.delays.max(initial=0) + 1}
        sizes |= {"work": model.kernel.work_size, "prototypes": max(self.noise.region.shape[1] - 1, 0)}
        sizes["noise_terms"], sizes["noise_entries"] = self.noise.process.shape
        self.adjustments, self.sample = Adjustments(**sizes), Sample(**sizes)
        self.state, self.scratch = EkfState(**sizes), EkfScratch(**sizes)
        self.sizes, self.checkpoint = sizes, self.state.memory.copy()
        self.reset()

    def _bind(self) -> None:
        self.kernel = self.model.kernel

    @property
    def covariance(self) -> np.ndarray:
        """The state's, without its padding."""
        return self.state.covariance[: len(self.scale), : len(self.scale)]

    def reset(self) -> None:
        for record in (self.adjustments, self.sample, self.state, self.scratch, self.report):
            record.clear()
        delayed = self.lines[1:] > self.lines[:-1]
        self.state.taps[:] = np.where(delayed, self.lines[:-1], -1)
        self.state.targets[: self.order] = self.every[self.n_factors : self.offsets]
        self.state.targets[self.order :] = self.state.taps[delayed]
        self.sample.commands[:] = self.nominal[self.order :][: len(self.delays)]
        self.report.health[:] = self.nominal[self.order + self.n_commands :]
