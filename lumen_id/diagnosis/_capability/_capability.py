"""Whether the plant is still within what a model, or a policy, was trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id._arguments import as_seed, name_list, opened
from lumen_id._compiled import entry_point
from lumen_id._errors import LumenError
from lumen_id._files import Packed, PathLike, load_arrays, reading, save_arrays
from lumen_id._threads import one_thread
from lumen_id.datasets import (
    Data,
    Runs,
    channel_matrix,
    channel_name,
    channels_with_role,
    check_sample_time,
    drop_outliers,
    read,
    sample_time,
)
from lumen_id.diagnosis._capability import _kernel as kernel
from lumen_id.diagnosis._capability._kernel import COMMAND_TESTS, Parameters, State, step_through, sweep
from lumen_id.diagnosis._gaps import usual_gaps
from lumen_id.diagnosis._threshold import check_false_alarm_rate
from lumen_id.estimators.internal import one_run
from lumen_id.models import Model
from lumen_id.models.internal import as_model

CAPABILITY_FORMAT = 1
_FEWEST_SAMPLES, _MOST_SIGNALS = 100, 200
_FALSE_ALARM_RATE = 1e-3
_NOTHING = np.empty(0)
_UNTRACED = (
    _NOTHING,
    np.zeros(1, bool),
    np.empty((0, 0)),
)  # what `step_through` takes to trace one sample, unused


@dataclass(frozen=True)
class Capability:
    """What some training runs covered: ranges, responses and noise. `fit_capability` makes it.

    Attributes:
        units: Those of the inputs, the outputs and the references, in that order.
        dt: The sample time, in seconds.
    """

    inputs: list[str]
    outputs: list[str]
    references: list[str]
    units: list[str] = field(repr=False)
    dt: float
    false_alarm_rate: float
    parameters: Parameters = field(repr=False)

    @property
    def signals(self) -> list[str]:
        return [*self.inputs, *self.outputs, *self.references]

    def monitor(self, *, feedback: bool = False) -> "CapabilityMonitor":
        """A monitor for one run. With ``feedback`` it gets each measurement with the command before it."""
        return CapabilityMonitor(self, feedback=feedback)

    def assess(self, data: Data) -> xr.Dataset:
        """``score``, ``capable`` and ``reason`` for each sample of one run. Causal."""
        run = one_run(data, "assess")
        check_sample_time(run, self.dt)
        rows, state = channel_matrix(run, self.signals, self.units), State(self.parameters)
        scores, statistics = sweep(self.parameters, state, rows, np.ones(len(rows), bool))
        columns = {"score": scores, "capable": scores <= 1, "reason": self._reasons(statistics)}
        variables = {name: ("time", values) for name, values in columns.items()}
        return xr.Dataset(variables, {"time": run["time"]}, {"name": run.attrs.get("name", "run")})

    def pack(self) -> Packed:
        """JSON values and arrays; `unpack` undoes it."""
        header = {name: value for name, value in vars(self).items() if name != "parameters"}
        return header, self.parameters.pack()

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        m, p, r = (len(header[group]) for group in ("inputs", "outputs", "references"))
        return cls(**header, parameters=Parameters.unpack(arrays, m, p, m + p + r))

    def save(self, path: PathLike) -> None:
        """Write a capability file, atomically."""
        save_arrays(path, "capability", CAPABILITY_FORMAT, *self.pack())

    def _reasons(self, statistics: np.ndarray) -> np.ndarray:
        """For each sample's statistics, the first test that fails and the signal that it blames."""
        values = statistics[:, kernel.VALUE]
        failing = (values - self.parameters.usual) / self.parameters.span > 1
        # Commands beyond all that training showed explain any other failure, even below their threshold.
        failing[:, COMMAND_TESTS] |= failing.any(axis=1) & (values[:, COMMAND_TESTS] > 1)
        test = failing.argmax(axis=1)
        blamed = statistics[np.arange(len(test)), kernel.BLAMED, test].astype(int)
        texts = np.array([[f"{kind}: {name}" for name in self.signals] for kind in kernel.TESTS], object)
        return np.where(failing.any(axis=1), texts[test, blamed], "")


class CapabilityMonitor:
    """Scores one sample at a time. The plant is within the capability while the score is at most 1."""

    def __init__(self, capability: Capability | PathLike, *, feedback: bool = False) -> None:
        capability = opened(capability, Capability, load_capability, "capability")
        self.capability, self._fit = capability, capability.parameters
        self._shapes = [(len(capability.inputs),), (len(capability.outputs),), (len(capability.references),)]
        self._state = State(self._fit, feedback=feedback)
        self._score = np.empty(1)
        # Load the compiled code now, so that no step has to wait for it.
        self.update(*map(np.zeros, self._shapes))
        self.reset()

    def reset(self) -> None:
        """Forget the past, for a new run."""
        self._state.clear()

    def update(self, commands: ArrayLike, measurements: ArrayLike, references: ArrayLike = _NOTHING) -> float:
        """The score of the next sample. NaN means missing, and a missing value is not within capability."""
        u, y, r = groups = self._numbers(commands, measurements, references)
        if [u.shape, y.shape, r.shape] != self._shapes:
            raise self._refusal(f"shapes {u.shape}, {y.shape}, {r.shape}")
        self._step(self._fit, self._state, np.concatenate(groups)[None], self._score, *_UNTRACED)
        return self._score.item()

    def update_many(
        self, commands: ArrayLike, measurements: ArrayLike, references: ArrayLike | None = None
    ) -> np.ndarray:
        """`update` for each row in turn."""
        u, y, r = self._numbers(commands, measurements, _NOTHING if references is None else references)
        r, traced = np.empty((len(y), 0)) if references is None else r, np.zeros(len(y), bool)
        if [u.shape, y.shape, r.shape] != [(len(y), *shape) for shape in self._shapes]:
            raise self._refusal(f"shapes {u.shape}, {y.shape}, {r.shape}")
        return sweep(self._fit, self._state, np.hstack([u, y, r]), traced)[0]

    @property
    def reason(self) -> str:
        """Why the last sample was outside the capability, such as ``noise: p_cc``. Empty if it was inside."""
        return str(self.capability._reasons(self._state.statistics[None])[0])

    @cached_property
    def _step(self) -> Callable[..., None]:
        return entry_point(step_through, self._fit, self._state, _NOTHING[None], self._score, *_UNTRACED)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_step"}

    def _numbers(self, *groups: ArrayLike) -> list[np.ndarray]:
        try:
            return [np.ascontiguousarray(group, np.float64) for group in groups]
        except (TypeError, ValueError) as error:
            raise self._refusal(f"something other than numbers ({error})") from error

    def _refusal(self, given: str) -> LumenError:
        own = self.capability
        return LumenError(
            f"The capability monitor takes the commands {own.inputs}, the measurements {own.outputs} and the "
            f"references {own.references}, but got {given}."
        )


def load_capability(path: PathLike) -> Capability:
    """Open what `Capability.save` wrote."""
    with reading(path, "capability"):
        return Capability.unpack(*load_arrays(path, "capability", CAPABILITY_FORMAT))


@one_thread()
def fit_capability(
    data: Data,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    references: Sequence[str] = (),
    model: Model | PathLike | None = None,
    false_alarm_rate: float = _FALSE_ALARM_RATE,
    seed: int = 0,
) -> Capability:
    """Learn what normal operation covers, from the runs that a model or a policy was trained on.

    Spikes, dropouts and sentinel values are left out, and logged.

    Args:
        inputs, outputs: The commands, of which there may be none, and the measurements. They default to the
            model's, or else to the channels with those roles.
        references: Set points whose range is watched as well.
        model: Its units are used, and leaving the range of its own training data also counts.
        false_alarm_rate: The share of normal samples that may be flagged, calibrated on held-out runs.
            Samples beyond the range of the references, or of the model, come on top of it.
        seed: For the random features of the predictors.
    """
    check_false_alarm_rate(false_alarm_rate)
    runs, references, seed = read(data), name_list(references), as_seed(seed)
    first, model = runs[0], None if model is None else as_model(model)
    if inputs is None:
        inputs = model.ports.commands.names if model else channels_with_role(first, "command")
    inputs = name_list(inputs)
    if outputs is None:
        sensors = [name for name in channels_with_role(first, "sensor") if name not in (*inputs, *references)]
        outputs = model.ports.outputs.names if model else sensors
    outputs = name_list(outputs)
    cleaned, _ = drop_outliers(runs, [*inputs, *references], outputs)
    return learn_capability(cleaned, runs, (inputs, outputs, references), model, false_alarm_rate, seed)


def learn_capability(
    runs: Runs | Sequence[xr.Dataset],
    logged: Runs | Sequence[xr.Dataset],
    channels: tuple[list[str], list[str], list[str]],
    model: Model | None,
    false_alarm_rate: float = _FALSE_ALARM_RATE,
    seed: int = 0,
) -> Capability:
    """`fit_capability` on ``runs`` without bad samples. Their gaps as ``logged`` are the ones that are usual."""
    from lumen_id.diagnosis._capability._fit import fit_parameters

    (inputs, outputs, references), first = channels, runs[0]
    names = [*inputs, *outputs, *references]
    if not outputs or len(names) > _MOST_SIGNALS:
        raise LumenError(
            f"The capability monitor takes at least one output and at most {_MOST_SIGNALS} signals, not "
            f"{len(outputs)} and {len(names)}. Name the channels with inputs= and outputs=."
        )
    ports = {c.name: c for c in (*model.ports.commands, *model.ports.outputs)} if model else {}
    own_units = [first[channel_name(first, name)].attrs.get("units", "") for name in names]
    units = [ports[n].unit if n in ports else unit for n, unit in zip(names, own_units, strict=True)]
    limits = np.array([(ports[n].low, ports[n].high) if n in ports else (-np.inf, np.inf) for n in names]).T
    dt, signals = model.ports.dt if model else sample_time(first), []
    for run in runs:
        check_sample_time(run, dt)
        values = channel_matrix(run, names, units)
        signals.append(np.where(np.isfinite(values), values, np.nan))
    counts = np.sum([np.isfinite(values).sum(axis=0) for values in signals], axis=0)
    if counts.min() < _FEWEST_SAMPLES:
        raise LumenError(
            f"The capability monitor needs {_FEWEST_SAMPLES} samples of each channel, and "
            f"'{names[counts.argmin()]}' has {counts.min()}. Add normal runs, or leave that channel out."
        )
    gaps = usual_gaps([channel_matrix(run, names) for run in logged])
    parameters = fit_parameters(signals, len(inputs), len(outputs), limits, gaps, false_alarm_rate, seed)
    return Capability(inputs, outputs, references, units, dt, false_alarm_rate, parameters)
