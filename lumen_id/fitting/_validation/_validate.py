"""How well a model does on runs that it has not seen."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lumen_id._arguments import whole_number
from lumen_id._display import Displayed
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id.datasets import Data, channel_matrix, describe, read
from lumen_id.fitting._data._preparation import screened
from lumen_id.fitting._validation._horizon import HorizonErrors
from lumen_id.fitting._validation._predict import check_divergence, checked_warmup, forecast, half_width
from lumen_id.fitting._validation._residuals import ResidualTests
from lumen_id.fitting._validation._responses import step_responses
from lumen_id.models import Model, Ports
from lumen_id.models.internal import as_model, check_room, input_matrix, output_matrix

LEVEL, SIGNIFICANCE = 0.95, 0.01  # of the prediction interval, and of the residual tests
MAX_HORIZON = 10_000
_WARMUP, _LENGTH_PER_WARMUP = 50, 10  # samples beyond the dead times, up to a tenth of a run
_LAGS, _LENGTH_PER_LAG = 25, 4  # of the residual tests, likewise up to a quarter
_COPIES = 16  # of a run's channels in memory
_LOW_COVERAGE, _MUCH_OUTSIDE = 0.85, 0.05  # shares of the samples that earn a warning
_UNEXPLAINED = 0.9  # of an output's standard deviation: an RMS error beyond this explains next to nothing
_ENOUGH = 30  # readings; with fewer, the share inside an interval says little
_MOVED = 0.1  # of an input's standard deviation in training: a smaller range tests no response
_PARTS = 10  # into which a run is cut, to see how much of it has readings
WHITE = "The one-step errors are white, and unrelated to the inputs."  # said in place of any notes


@dataclass(frozen=True)
class Validation(Displayed):
    """What `validate` found. Errors are measurement minus model, in each output's unit.

    Attributes:
        errors: Of the free run, by ``output``: ``rmse``; ``nrmse``, its share of the measurements' standard
            deviation; ``mape``, in percent; ``bias``; ``largest``; and ``coverage``, the share of
            measurements inside the 95 % prediction interval.
        runs: By ``run``: ``rmse``, the ``warmup`` used, the share of samples ``outside`` the training
            region, the time of the first (``outside_from``), and the ``outside_channel`` most to blame.
        horizon: The RMS error of predictions made ``horizon`` samples ahead, by output.
        residuals: Of the one-step errors: ``autocorrelation`` and ``input_correlation`` by ``lag``, each
            with its 95 % ``_band``, and the p-values ``whiteness_p`` and ``independence_p``.
        responses: ``response`` to steps up and down, and ``static_gain``, at the nominal inputs.
        worst: The worst run: ``measured``, ``predicted``, the interval's ``half_width`` and ``outside``.
        failures: A message for each run that diverged or could not be used. The figures leave these out.
        unassessed: What these runs cannot show, and why: too few readings, or inputs that never move.
        outliers: The bad samples that were left out, as `datasets.drop_outliers` lists them.
    """

    model: Model
    errors: xr.Dataset
    runs: xr.Dataset
    horizon: xr.DataArray
    residuals: xr.Dataset
    responses: xr.Dataset
    worst: xr.Dataset
    failures: tuple[str, ...]
    unassessed: tuple[str, ...] = ()
    outliers: dict[str, Any] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        """Reasons not to rely on the model for runs like these. Its own problems come first."""
        found = [*self.model.summary.get("problems", ()), *self.failures, *self.unassessed]
        columns = as_lists(self.errors, "nrmse", "coverage", "rmse")
        for channel, nrmse, coverage, rmse in zip(self.model.ports.outputs, *columns, strict=True):
            if coverage < _LOW_COVERAGE:
                found.append(
                    f"Only {coverage:.0%} of '{channel.name}' lies inside the 95 % prediction interval."
                )
            elif _UNEXPLAINED < nrmse < np.inf and rmse > 2 * channel.noise:
                found.append(
                    f"The free run of '{channel.name}' is no nearer to the measurements than their mean is."
                )
        columns = as_lists(self.runs, "run", "outside", "outside_from", "outside_channel")
        for name, share, time, channel in zip(*columns, strict=True):
            if share > _MUCH_OUTSIDE:
                found.append(
                    f"Run '{name}' is outside the training region for {share:.0%} of its samples, "
                    f"from {time:g} s on, mostly in '{channel}'."
                )
        return found

    @property
    def notes(self) -> list[str]:
        """What the residual tests say could still be improved. On long records they see very small flaws."""
        found, tests = [], self.residuals
        for name in self.model.ports.outputs.names:
            own = tests.sel(output=name)
            if np.isnan(own["whiteness_p"]):
                found.append(f"'{name}' has too few measurements to test its one-step errors.")
            elif own["whiteness_p"] < SIGNIFICANCE:
                found.append(
                    f"The one-step errors of '{name}' are not white "
                    f"(correlation up to {float(abs(own['autocorrelation']).max()):.2f})."
                )
            found += [
                f"The one-step errors of '{name}' still depend on '{source}' "
                f"(correlation up to {float(abs(own['input_correlation'].sel(input=source)).max()):.2f})."
                for source in own["input"].values[own["independence_p"].values < SIGNIFICANCE]
            ]
        return found

    def table(self) -> tuple[list[str], list[list[object]]]:
        """A header, and a row of the main figures for each output."""
        header = ["output", "unit", "RMS error", "of std", "bias", "largest", "one step ahead"]
        figures = as_lists(self.errors, "rmse", "nrmse", "bias", "largest", "coverage")
        return [*header, "in 95 % interval"], [
            [channel.name, channel.unit, rmse, f"{nrmse:.2%}", bias, largest, one_step, f"{coverage:.1%}"]
            for channel, one_step, rmse, nrmse, bias, largest, coverage in zip(
                self.model.ports.outputs, self.horizon.values[0], *figures, strict=True
            )
        ]

    def to_json(self) -> dict[str, Any]:
        """The figures as nested dictionaries, without the curves."""
        ports, outputs = self.model.ports, {}
        for channel in ports.outputs:
            tests, gains = self.residuals.sel(output=channel.name), self.responses["static_gain"]
            outputs[channel.name] = {
                "unit": channel.unit,
                **{name: float(figure.sel(output=channel.name)) for name, figure in self.errors.items()},
                "rmse_by_horizon": self.horizon.sel(output=channel.name).to_series().to_dict(),
                "whiteness_p": float(tests["whiteness_p"]),
                "independence_p": tests["independence_p"].to_series().to_dict(),
                "static_gain": gains.sel(output=channel.name).to_series().to_dict(),
            }
        fields = ("run", "warmup", "outside", "outside_from", "outside_channel", "rmse")
        runs = [
            {"name": name, **dict(zip(fields[1:-1], rest, strict=True))}
            | {"rmse": dict(zip(ports.outputs.names, rmse, strict=True))}
            for name, *rest, rmse in zip(*as_lists(self.runs, *fields), strict=True)
        ]
        remarks = {name: [*getattr(self, name)] for name in ("failures", "warnings", "notes", "unassessed")}
        results = {"outputs": outputs, "runs": runs, "outliers": self.outliers}
        return {"family": self.model.family, "dt": ports.dt} | results | remarks


def as_lists(table: xr.Dataset, *names: str) -> list[list[Any]]:
    return [table[name].values.tolist() for name in names]


class _Totals(NamedTuple):
    """Sums over the measurements, by output. ``level`` is a measurement less its nominal value."""

    samples: np.ndarray
    error: np.ndarray
    squared_error: np.ndarray
    relative_error: np.ndarray
    covered: np.ndarray
    level: np.ndarray
    squared_level: np.ndarray


@np.errstate(all="ignore")
def _totals(measured: np.ndarray, error: np.ndarray, width: np.ndarray, nominal: np.ndarray) -> _Totals:
    size, level, total = np.abs(error), measured - nominal, partial(np.nansum, axis=0)
    of_errors = total(np.isfinite(error)), total(error), total(error**2), total(size / np.abs(measured))
    return _Totals(*of_errors, total(size <= width), total(level), total(level**2))


@np.errstate(all="ignore")
def _errors(totals: _Totals, largest: np.ndarray, names: list[str]) -> xr.Dataset:
    mean = _Totals(*np.divide(totals, totals.samples))
    figures = {
        "rmse": np.sqrt(mean.squared_error),
        "nrmse": np.sqrt(mean.squared_error / np.maximum(mean.squared_level - mean.level**2, 0.0)),
        "mape": 100 * mean.relative_error,
        "bias": mean.error,
        "largest": largest,
        "coverage": mean.covered,
    }
    return xr.Dataset({name: ("output", values) for name, values in figures.items()}, {"output": names})


def _gaps(ports: Ports, run: xr.Dataset, measured: np.ndarray) -> list[str]:
    """A sentence for each command or output that has no value in most of a run."""
    known = np.isfinite(np.column_stack([channel_matrix(run, ports.commands.names), measured]))
    parts = np.array_split(known, min(_PARTS, len(known)))
    shares = np.mean([part.any(axis=0) for part in parts], axis=0)
    return [
        f"Not assessed: most of {describe(run)}, in which '{name}' has no values."
        for name, share in zip([*ports.commands.names, *ports.outputs.names], shares, strict=True)
        if share < 0.5
    ]


@one_thread()
def validate(
    model: Model | PathLike, data: Data, *, warmup: int | None = None, horizon: int = 100
) -> Validation:
    """Measure the errors of ``model`` on ``data``, and test what is left of them.

    As in `fit`, bad samples are left out and long idling is thinned. A run that diverges or cannot be used
    is reported in ``failures``, and the rest go on.

    Args:
        warmup: How many of each run's first samples set the state; they are not scored. The default is a
            tenth of the run, up to 50 plus the dead times. With 0 the model starts at rest.
        horizon: The longest prediction horizon, in samples.

    Raises:
        DivergenceError: If the model diverges in every run.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs[:3], inputs=["u_tfv", "u_tov"], outputs=["p_cc"], family="process")
        >>> validation = lumen_id.validate(model, logs[3])
        >>> validation.errors["nrmse"].item() < 0.5
        True
        >>> validation.plot().savefig("free_run.png")
    """
    horizon, model = whole_number("horizon", horizon, 1, MAX_HORIZON), as_model(model)
    ports = model.ports
    runs, outliers = screened(read(data), ports.inputs.names, ports.outputs.names)
    names, dead_time = ports.outputs.names, int(ports.inputs.delays.max() + ports.outputs.delays.max())
    lengths = runs.lengths
    ahead = HorizonErrors(model, min(horizon, max(lengths) // 2), sum(lengths))
    lags = max(1, min(_LAGS + dead_time, max(lengths) // _LENGTH_PER_LAG))
    tests, largest = ResidualTests(ports.commands.names, names, lags), np.full(len(names), np.nan)
    totals, rows, failures, unassessed = list[_Totals](), [], list[LumenError](), list[str]()
    worst, worst_score, moved = xr.Dataset(), -1.0, False
    for run, name, length in zip(runs, runs.names, lengths, strict=True):
        skip = min(length // _LENGTH_PER_WARMUP, _WARMUP + dead_time) if warmup is None else warmup
        try:
            skip = checked_warmup(run, skip)
            check_room(ports, run, _COPIES, "Validating")
            inputs, measured = input_matrix(ports, run), output_matrix(ports, run)
            if np.isnan(measured[skip:]).all():
                raise LumenError(
                    f"There are no measurements in {describe(run)} after its first {skip} samples. "
                    "Shorten the warm-up, or leave that run out."
                )
            free = forecast(model, inputs, measured[:skip])
            check_divergence(model, run, free.mean)
        except LumenError as failure:
            failures.append(failure)
            continue
        unassessed += _gaps(ports, run, measured)
        moved |= bool((np.ptp(inputs, axis=0) > _MOVED * ports.inputs.array("scale")).any())
        error, width = (measured - free.mean)[skip:], half_width(free, LEVEL)
        totals.append(own := _totals(measured[skip:], error, width[skip:], ports.outputs.array("nominal")))
        largest = np.fmax(largest, np.fmax.reduce(np.abs(error)))
        tests.add(inputs[skip:, : len(ports.commands)], ahead.add(inputs, measured, skip)[skip:])

        blamed, time = model.region.outside(inputs, free.mean), run["time"].values
        outside = blamed != ""
        culprits, counts = np.unique(blamed[outside], return_counts=True)
        rmse = np.sqrt(own.squared_error / np.where(own.samples, own.samples, np.nan))
        left = (time[outside.argmax()], culprits[counts.argmax()]) if outside.any() else (np.nan, "")
        rows.append((name, rmse, skip, outside.mean(), *left))
        if (score := np.nanmean(rmse / ports.outputs.array("scale"))) > worst_score:
            curves = {"measured": measured, "predicted": free.mean, "half_width": width}
            variables: dict[str, Any] = {key: (("time", "output"), curve) for key, curve in curves.items()}
            variables["outside"] = ("time", outside)
            worst, worst_score = xr.Dataset(variables, {"time": time, "output": names}, {"name": name}), score
    for problem in failures[not rows :]:
        log.warning("%s", problem)
    if not rows:
        raise failures[0]
    total = _Totals(*np.sum(totals, axis=0))
    unassessed += [
        f"Not assessed: '{name}', which was measured {count:.0f} times after the warm-up. It takes {_ENOUGH}."
        for name, count in zip(names, total.samples, strict=True)
        if count < _ENOUGH
    ]
    if not moved:
        unassessed.append("Not assessed: the response to the inputs, which never move in these runs.")

    run_names, run_errors, *rest = map(np.array, zip(*rows, strict=True))
    fields = zip(("warmup", "outside", "outside_from", "outside_channel"), rest, strict=True)
    by_run = {"rmse": (("run", "output"), run_errors), **{key: (("run",), values) for key, values in fields}}
    errors, table = _errors(total, largest, names), xr.Dataset(by_run, {"run": run_names, "output": names})
    checks = ahead.result(), tests.result(), step_responses(model), worst
    return Validation(model, errors, table, *checks, tuple(map(str, failures)), tuple(unassessed), outliers)
