"""The arrays of one filter."""

import numpy as np

from lumen_id._compiled import BLOCK, Record, padded
from lumen_id.estimators._filter._gate import Gate
from lumen_id.estimators._filter._gate_kernels import HELD
from lumen_id.estimators._filter._kernels import FLOOR
from lumen_id.estimators._filter._noise import RATE_DECAY, Noise
from lumen_id.models import Channels, Kernel, Model


class Core(Record):
    """The filter's state is: factors, the model's state, offsets, factors' rates, sensor delay lines.

    Matrices are padded with zeros to whole blocks.
    """

    _local = ("kernel", "shift_column", "estimate")

    kernel: Kernel
    shift_column: np.ndarray
    estimate: np.ndarray  # the memory that is rewound when readings that were held back prove true,
    checkpoint: np.ndarray  # and what it is rewound to
    feedback: bool
    order: int
    n_factors: int  # health inputs that are estimated
    n_health: int
    offsets: int  # where the offsets start in the state
    rates: int
    lines: np.ndarray  # where each output's delay line starts
    taps: np.ndarray  # the entry of each line that is measured now, or -1
    flags: np.ndarray  # samples taken, and whether there is a shift
    commands: np.ndarray
    readings: np.ndarray
    report: np.ndarray
    mean: np.ndarray
    shift: np.ndarray  # from the mean to the best estimate
    padded_covariance: np.ndarray
    # Before the first sample.
    nominal: np.ndarray  # the model's state and inputs, with each factor's mean
    scale: np.ndarray  # of the filter's state
    health_start: np.ndarray
    offset_start: np.ndarray
    rate_start: np.ndarray
    # The known inputs.
    delays: np.ndarray
    past: np.ndarray  # newest first
    past_variance: np.ndarray  # of those that are not known
    command_gaps: np.ndarray  # samples since each was last believed
    held: np.ndarray  # where a valve is stuck, or NaN
    slowness: np.ndarray  # 0 follows the command, 1 follows `lagged`
    lagged: np.ndarray
    applied: np.ndarray
    input_shift: np.ndarray
    previous: np.ndarray
    # The linearisation.
    z: np.ndarray
    out: np.ndarray
    jacobian: np.ndarray
    work: np.ndarray
    away: np.ndarray
    value: np.ndarray
    columns: np.ndarray  # where the factors and the model's state are in z
    sources: np.ndarray  # the rows of `out` that the transition stores,
    targets: np.ndarray  # and where
    forward: np.ndarray
    prompt: np.ndarray  # the outputs without delay
    direct: np.ndarray  # how those follow the factors and the model's state
    shared: np.ndarray  # the columns of `direct` with several entries that are not zero
    lone: np.ndarray  # the row and column of each entry that is alone in its column
    counts: np.ndarray  # how many of these two lists are in use
    every: np.ndarray  # 0, 1, 2, ...
    decay: np.ndarray  # of the offsets and rates
    # The noise.
    stir: np.ndarray  # `doubt`, then `doubt` times each command's recent squared move
    process: np.ndarray  # a flattened matrix for each of `stir`; the last stands for all that follow
    weights: np.ndarray  # of those matrices
    doubt: np.ndarray  # factors on the process noise: for being in a new region, and for a faulty plant
    familiar: np.ndarray
    distances: np.ndarray
    stir_scale: np.ndarray
    walk: np.ndarray
    ceiling: np.ndarray
    sensor: np.ndarray
    sensor_relative: np.ndarray
    sensor_motion: np.ndarray
    unrest: np.ndarray  # each output's recent squared move
    output_scale: np.ndarray
    # The update.
    usable: np.ndarray
    verdicts: np.ndarray  # of the gate on each reading
    used: np.ndarray
    misfit: np.ndarray  # the recent squared innovation of the readings used, over its variance
    expected: np.ndarray
    outputs: np.ndarray
    innovations: np.ndarray
    deviations: np.ndarray
    whitener: np.ndarray
    whitened: np.ndarray
    gain: np.ndarray  # transposed, per whitened innovation
    # Scratch space.
    cross: np.ndarray
    turned: np.ndarray
    shifted: np.ndarray
    spread: np.ndarray
    moved: np.ndarray
    spare: np.ndarray
    column: np.ndarray
    motion: np.ndarray
    misses: np.ndarray

    def __init__(
        self,
        model: Model,
        noise: Noise,
        *,
        estimate_health: bool,
        feedback: bool,
        glitches: bool,
        questions_repeats: bool,
    ) -> None:
        ports, n, m = model.ports, model.order, len(model.ports.outputs)
        self.model, self.feedback, self.order, self.n_health = model, bool(feedback), n, len(ports.health)
        p = self.n_factors = self.n_health * estimate_health
        trending = np.flatnonzero((noise.rate_start + noise.rate_walk)[:p] > 0)
        q = self.n_rates = int(trending[-1]) + 1 if len(trending) else 0
        known, lags = len(ports.inputs) - p, ports.outputs.delays
        delayed, self.prompt = np.flatnonzero(lags), np.flatnonzero(lags == 0)
        self.offsets, self.rates = p + n, p + n + m
        self.lines = np.cumsum([self.rates + q, *lags])
        self.delays = ports.inputs.delays[:known]
        self.columns = np.concatenate([n + known + np.arange(p), np.arange(n)])
        self.sources = np.concatenate([np.arange(n), n + delayed])
        self.every = np.arange(self.lines[-1] + known + 1)
        self.nominal = np.concatenate([model.state_nominal, ports.inputs.array("nominal")])
        self.output_scale, health_scale = ports.outputs.array("scale"), ports.health.array("scale")[:p]
        line_scale = np.repeat(self.output_scale, lags)
        self.scale = np.concatenate(
            [health_scale, model.state_scale, self.output_scale, 1e-3 * health_scale[:q], line_scale]
        )
        self.stir_scale = ports.commands.array("scale") ** -2.0
        self._take_noise(noise)
        self._allocate()
        self.checkpoint = np.zeros_like(self.words_before("commands"))
        self.gate = Gate(
            Channels(ports.inputs[:known]),
            ports.outputs,
            glitches=glitches,
            questions_repeats=questions_repeats,
        )

        self.taps[:] = np.where(lags > 0, self.lines[:-1], -1)
        self.targets[:] = np.concatenate([p + np.arange(n), self.taps[delayed]])
        self.usable[:], self.held[:], self.doubt[:] = True, np.nan, 1.0
        self.commands[:] = self.nominal[n : n + known]
        self.report[self.parts["health"]] = self.nominal[n + len(ports.commands) :]
        self._blank = self.memory.copy()

    def _take_noise(self, noise: Noise) -> None:
        p, q = self.n_factors, self.n_rates
        for name in ("sensor", "sensor_relative", "sensor_motion", "familiar", "offset_start", "rate_start"):
            setattr(self, name, np.array(getattr(noise, name), np.float64, order="C"))
        self.health_start = np.array(noise.health_start[:p], np.float64)
        self.decay = np.concatenate([noise.offset_decay, np.full(q, RATE_DECAY)])
        self.walk = FLOOR * self.scale**2
        self.walk[:p] += noise.health_walk[:p]
        self.walk[self.rates : self.rates + q] += noise.rate_walk[:q]
        self.ceiling = np.maximum(self.health_start, (3 * self.scale[:p]) ** 2)
        stirred = noise.stirred[:1] if (noise.stirred == noise.stirred[:1]).all() else noise.stirred
        self.process = np.array([noise.process, *stirred], np.float64).reshape(-1, noise.process.size)

    def _allocate(self) -> None:
        ports, n, m, h = self.model.ports, self.order, len(self.output_scale), self.n_health
        lengths = {"state": int(self.model.delay_lines[-1])}
        lengths |= dict.fromkeys(("offsets", "outputs", "innovations", "whitened"), m)
        lengths |= {"health": h, "health_std": h, "verdicts": m, "command_gaps": len(ports.commands)}
        lengths["health_covariance"] = h * h
        ends = np.cumsum(list(lengths.values())).tolist()
        self.parts = {
            name: slice(end - length, end) for (name, length), end in zip(lengths.items(), ends, strict=True)
        }
        size, known, width, stored = len(self.scale), len(self.delays), len(self.nominal), len(self.sources)
        wide, many = padded(size, BLOCK), padded(m, BLOCK)
        reals = {
            "mean shift column": size,
            "lagged applied input_shift": known,
            "previous": len(ports.commands),
            "distances": max(self.familiar.shape[1] - 1, 0),
            "misfit unrest expected outputs innovations deviations whitened motion misses": m,
            "z away": width,
            "out value": n + m,
            "gain": (m, wide),
            "cross": (many, wide),
            "turned": (wide, many),
            "direct": (len(self.prompt), self.offsets),
            "shifted": (m, 1),
            "whitener spread": (m, many),
            "padded_covariance": (wide, wide),
            "past past_variance": (known, self.delays.max(initial=0) + 1),
            "jacobian": (n + m, width),
            "work": self.model.kernel.work_size,
            "forward": (stored, self.offsets),
            "moved": (stored, wide),
            "stir": 1 + len(ports.commands),
            "weights": len(self.process),
            "spare": self.process.shape[1],
            "report": ends[-1],
        }
        whole = {
            "taps": m,
            "targets": stored,
            "flags counts": 2,
            "shared": self.offsets,
            "lone": (self.offsets, 2),
        }
        estimate = {np.float64: reals, np.int64: whole, np.bool_: {"used": m}}
        given = {
            np.float64: {"commands held slowness": known, "readings": m, "doubt": 2},
            np.int64: {"verdicts": m, "command_gaps": known},
            np.bool_: {"usable": m},
        }
        self.allocate(estimate, given)

    def _bind(self) -> None:
        self.kernel, self.shift_column = self.model.kernel, self.shift.reshape(-1, 1)
        self.estimate = self.words_before("commands")

    @property
    def covariance(self) -> np.ndarray:
        return self.padded_covariance[: len(self.mean), : len(self.mean)]

    @property
    def lone_outlier(self) -> int:
        """The sensor whose reading is being held back, if there is just one, and otherwise -1."""
        held = (self.verdicts == HELD).nonzero()[0]
        return int(held[0]) if len(held) == 1 else -1

    def reset(self) -> None:
        self.memory[:] = self._blank
        self.gate.reset()

    def copy_from(self, other: "Core") -> None:
        """Take over the whole state of a filter of the same make."""
        self.memory[:], self.gate.memory[:] = other.memory, other.gate.memory
        self.gate.keep_estimate()
