"""Free runs of a model over logged inputs."""

from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
import xarray as xr

from lumen_id import datasets
from lumen_id._errors import DivergenceError, LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id.datasets import Data, Runs, describe, make_run, read
from lumen_id.datasets.internal import counted
from lumen_id.estimators.internal import estimate_state
from lumen_id.models import Channels, Ensemble, Model
from lumen_id.models.internal import Forecast, advance, as_model, check_room, input_matrix, output_matrix
from lumen_id.models.internal import interval as parameter_interval

_WINDOW = 500  # the most samples that a state is fitted to
_DIVERGED_RANGES, _DIVERGED_SCALES = 1e3, 1e12  # from nominal: the latter where no training range is known
_ONE_SIGMA = 0.683
_COPIES, _INTERVAL_COPIES = 4, 8  # of a run's channels in memory


def forecast(model: Model, inputs: np.ndarray, measured: np.ndarray) -> Forecast:
    """The free run over ``inputs``, with the state set by ``measured``, which covers the warm-up only.

    The disturbance that the warm-up shows is carried on. It fades as the noise model says, down to the run's offset.
    """
    run, known = _free_run(model, inputs, measured), len(measured)
    if isinstance(model, Ensemble):
        return run
    noise, ahead = model.noise_model, np.arange(len(inputs) - known)[:, None]
    for j in range(len(noise.decay) if known else 0):
        run.mean[known:, j] += _carried(model, j, (measured - run.mean[:known])[-_WINDOW:, j], ahead[:, 0])
    if not model.summary.get("integrating"):
        return run
    # An integrator sums up its disturbances, and any error in its rate.
    state, spread = model.rest_state(inputs[0]), np.array(run.noise)

    def since_warm_up(other: Model) -> np.ndarray:
        outputs = other.simulate(inputs, state)
        return outputs - outputs[max(known - 1, 0)]

    rate = np.nan_to_num(parameter_interval(model, since_warm_up, _ONE_SIGMA).half_width)
    spread[known:] = np.sqrt(
        noise.free_run**2 + (1 - noise.decay**2) * noise.slow**2 * ahead + rate[known:] ** 2
    )
    return Forecast(run.mean, spread, run.disagreement)


def _carried(model: Model, output: int, errors: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """The expected error so many samples ``ahead`` of a warm-up with these ``errors``, by Gaussian conditioning."""
    noise, seen = model.noise_model, np.flatnonzero(np.isfinite(errors))
    slow, decay, offset = (
        noise.slow[output] ** 2,
        noise.decay[output],
        model.ports.outputs[output].offset ** 2,
    )
    covariance = (
        offset + slow * decay ** np.abs(seen[:, None] - seen) + noise.white[output] ** 2 * np.eye(len(seen))
    )
    weights = np.linalg.solve(covariance, errors[seen])
    return offset * weights.sum() + slow * (weights @ decay ** (len(errors) - seen)) * decay**ahead


def _free_run(model: Model, inputs: np.ndarray, measured: np.ndarray) -> Forecast:
    """A long warm-up is fitted at both ends, so that drift within it does not carry over."""
    if len(measured) <= 2 * _WINDOW:
        return _run_from(model, inputs, estimate_state(model, inputs, measured))
    split, state = len(measured) - _WINDOW, estimate_state(model, inputs, measured[:_WINDOW])
    early = _run_from(model, inputs[:split], state)
    advance(model.kernel, model.ports.delays, state, inputs[:split], np.empty_like(early.mean))
    late = _run_from(model, inputs[split:], estimate_state(model, inputs[split:], measured[split:], state))
    return Forecast(*map(np.vstack, zip(vars(early).values(), vars(late).values(), strict=True)))


def _run_from(model: Model, inputs: np.ndarray, state: np.ndarray) -> Forecast:
    if isinstance(model, Ensemble):
        return model.forecast(inputs, state)
    mean, noise = model.simulate(inputs, state), model.noise_model.free_run
    return Forecast(mean, np.broadcast_to(noise, mean.shape), np.broadcast_to(0.0, mean.shape))


def _range_warnings(channels: Channels, run: xr.Dataset, values: np.ndarray) -> list[str]:
    """A sentence for each channel whose ``values`` leave its training range."""
    return [
        f"In {describe(run)}, '{channel.name}' leaves its training range of {channel.low:.4g} to {channel.high:.4g} "
        f"at {run['time'].values[np.argmax(excess > 0)]:g} s, for {counted(np.sum(excess > 0), 'sample')}, and "
        f"reaches {column[excess.argmax()]:.4g}. The model can only guess there."
        for channel, column, excess in zip(channels, values.T, channels.excess(values).T, strict=True)
        if excess.max() > 0
    ]


def check_divergence(model: Model, run: xr.Dataset, outputs: np.ndarray) -> None:
    """Refuse outputs that lie a thousand training ranges from nominal, or that are not numbers."""
    channels = model.ports.outputs
    span = np.maximum(channels.array("high") - channels.array("low"), channels.array("scale"))
    reach = np.where(np.isfinite(span), _DIVERGED_RANGES * span, _DIVERGED_SCALES * channels.array("scale"))
    lost = ~(np.abs(outputs - channels.array("nominal")) < reach)
    if lost.any():
        sample, column = np.unravel_index(lost.argmax(), lost.shape)
        raise DivergenceError(
            f"The model diverges in {describe(run)} at {run['time'].values[sample]:g} s, first in "
            f"'{channels[column].name}'. Fit it on data that covers these inputs, or try another family."
        )


def checked_warmup(run: xr.Dataset, warmup: Any) -> int:
    """Refuse a warm-up that does not fit into ``run``."""
    if not (issubclass(type(warmup), Real) and warmup % 1 == 0 and 0 <= warmup <= run.sizes["time"]):
        raise LumenError(
            f"The warm-up must be 0 to {run.sizes['time']} samples for {describe(run)}, not {warmup}."
        )
    return int(warmup)


def half_width(run: Forecast, level: float) -> np.ndarray:
    """How far each measurement may lie from the free run, with probability ``level``."""
    if not 0 < level < 1:
        raise LumenError(f"An interval's level lies between 0 and 1, such as 0.95, not {level}.")
    return NormalDist().inv_cdf(0.5 + level / 2) * np.hypot(run.noise, run.disagreement)


def predict(
    model: Model | PathLike, data: Data, *, warmup: int = 0, interval: float | None = None
) -> xr.Dataset | Runs:
    """Run ``model`` freely over the inputs in ``data``.

    Health inputs come from the log where it has them, and are nominal otherwise.

    Args:
        warmup: How many of the first measured samples set the state. With 0 the model starts at rest.
            Later measurements may be missing, and are never read.
        interval: A probability, such as 0.95. It adds ``NAME_low`` and ``NAME_high``, between which a
            measurement should lie, and ``outside``, which marks where the run leaves the training region and
            the interval cannot be trusted. An ensemble also gives ``NAME_noise`` and ``NAME_disagreement``.

    Returns:
        A Dataset with each output on the run's ``time``, or `Runs` of them if ``data`` holds several. Its
        attribute ``warnings``, which is also logged, says where an input leaves the training range.

    Raises:
        DivergenceError: The message names the run, time and channel.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs[:3], inputs=["u_tfv", "u_tov"], outputs=["p_cc"], family="process")
        >>> list(lumen_id.predict(model, logs[3], warmup=20, interval=0.95))
        ['p_cc', 'p_cc_low', 'p_cc_high', 'outside']
    """
    model = as_model(model)
    results = [predict_run(model, run, warmup=warmup, interval=interval) for run in read(data)]
    return results[0] if len(results) == 1 else Runs(results)


def predict_run(
    model: Model, run: xr.Dataset, *, warmup: int = 0, interval: float | None = None
) -> xr.Dataset:
    """`predict`, for exactly one run."""
    ports, warmup = model.ports, checked_warmup(run, warmup)
    check_room(ports, run, _COPIES if interval is None else _INTERVAL_COPIES, "Predicting")
    inputs = input_matrix(ports, run)
    warnings = [*model.summary.get("problems", ()), *_range_warnings(ports.inputs, run, inputs)]
    for warning in warnings:
        log.warning("%s", warning)
    measured = np.empty((0, len(ports.outputs)))
    if warmup:
        head = Runs([run.isel(time=slice(warmup))])
        head, _ = datasets.drop_outliers(head, ports.inputs.names, ports.outputs.names)  # this loads scipy
        measured = output_matrix(ports, head[0])
    if warmup and not np.isfinite(measured).any():
        raise LumenError(
            f"The first {warmup} samples of {describe(run)} hold no value of "
            f"{', '.join(ports.outputs.names)}. Lengthen the warm-up, or set it to 0 to start at rest."
        )
    result = forecast(model, inputs, measured)
    check_divergence(model, run, result.mean)
    series, flags = {"": result.mean}, {}
    if interval is not None:
        width = half_width(result, interval)
        series |= {"_low": result.mean - width, "_high": result.mean + width}
        if isinstance(model, Ensemble):
            series |= {"_noise": result.noise, "_disagreement": result.disagreement}
        flags["outside"] = model.region.outside(inputs, result.mean) != ""
    names = ports.outputs.names
    channels = {name + end: values[:, j] for end, values in series.items() for j, name in enumerate(names)}
    units, notes = {c.name + end: c.unit for end in series for c in ports.outputs}, {"warnings": warnings}
    return make_run(run["time"].values, channels | flags, name=run.attrs["name"], units=units, metadata=notes)
