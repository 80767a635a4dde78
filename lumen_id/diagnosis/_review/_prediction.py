"""A firing against a prediction that was made before the test, or that a model makes from its commands."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from lumen_id import fitting
from lumen_id._errors import DivergenceError, LumenError
from lumen_id.datasets import channel_matrix, describe, has_channel, read, sample_time
from lumen_id.datasets.internal import burns_in, noise_of, stretches_of, time_of
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._result import Assessment, Envelope, ReviewFinding
from lumen_id.diagnosis._review._words import amount, digits_for, seconds
from lumen_id.diagnosis._sequences._alignment import Timeline
from lumen_id.diagnosis._sequences._samples import Samples, cleaned
from lumen_id.diagnosis._sequences._statistics import extent_of
from lumen_id.models import Model

_TOLERANCE = 0.05  # by default, of a channel's predicted range,
_OF_LEVEL = {"prediction": 0.03, "model": 0.01}  # or of its level if that is more,
_INTERVAL = 0.9999  # or a model's own interval if that is wider still
# Readings are averaged over this share of the active time, and may be that early or late.
_WINDOW, _FEWEST_SAMPLES = 0.003, 3
_NOISE = 4.0  # standard deviations of that average's noise widen the band
_WARMUP = 0.02  # of the run sets a model's state
_COMPARED = 0.8  # of the active time must be predicted
_SAME_CLOCK = 0.5  # of its length: a predicted burn that is further from the real one is on another clock


def against_prediction(
    firing: LoggedFiring, prediction: xr.Dataset, tolerances: Mapping[str, float]
) -> Assessment:
    time, burns = time_of(prediction), []
    if has_channel(prediction, firing.lead):
        burns = burns_in(time, channel_matrix(prediction, [firing.lead])[:, 0], False)
    spans = [(time[lit], time[out - 1]) for lit, out in burns]
    times = _by_commands(firing, prediction)
    if not np.isfinite(times).any():
        times = firing.time
        if spans and firing.burn.burns:
            offset = spans[0][0] - times[firing.burn.burns[0][0]]
            times = times + offset * (abs(offset) > _SAME_CLOCK * (spans[0][1] - spans[0][0]))
    found = _compare(firing, prediction, times, tolerances, "prediction")
    logged = sum(np.ptp(np.clip([np.nanmin(times), np.nanmax(times)], *span)) for span in spans)
    if logged < _COMPARED * sum(map(np.ptp, spans)):
        return found._replace(doubts=[*found.doubts, "The log holds only a part of the predicted burn."])
    return found


def against_model(firing: LoggedFiring, model: Model, tolerances: Mapping[str, float]) -> Assessment:
    run = (
        firing.run if np.isclose(firing.dt, model.ports.dt) else read(firing.run, rate=1 / model.ports.dt)[0]
    )
    # A health factor that a simulator logs would explain away the very fault that is looked for.
    run = run.drop_vars(model.ports.health.names, errors="ignore")
    try:
        prediction = fitting.predict(model, run, warmup=int(_WARMUP * run.sizes["time"]), interval=_INTERVAL)
    except DivergenceError as error:
        return Assessment(doubts=[str(error)])
    assert isinstance(prediction, xr.Dataset)
    found = _compare(firing, prediction, firing.time, tolerances, "model")
    problems = [f"Problem with the model: {problem}" for problem in model.summary.get("problems", ())]
    findings = [replace(one, decisive=one.decisive and not problems) for one in found.findings]
    return found._replace(findings=findings, doubts=[*found.doubts, *problems])


def _by_commands(firing: LoggedFiring, prediction: xr.Dataset) -> np.ndarray:
    """For each of the firing's samples, the same moment of the prediction. NaN unless they share a command's move."""
    names = [name for name in firing.commands if has_channel(prediction, name)]
    commands = channel_matrix(prediction, names, [firing.units[name] for name in names])
    planned, own = Samples(cleaned(commands, len(names)), sample_time(prediction)), firing.samples(names)
    timeline = Timeline.of([planned], "commands", range(len(names)))
    if not timeline or np.isnan(timeline.starts(own)[1:-1]).all():
        return np.full(len(firing.time), np.nan)
    pairs = np.array([timeline.align(run).times.ravel() for run in (own, planned)])
    real, same = pairs[:, np.isfinite(pairs).all(axis=0)]
    return time_of(prediction)[0] + np.interp(
        firing.time - firing.time[0], np.maximum.accumulate(real), same, np.nan, np.nan
    )


def _compare(
    firing: LoggedFiring,
    prediction: xr.Dataset,
    times: np.ndarray,
    tolerances: Mapping[str, float],
    source: str,
) -> Assessment:
    names = [name for name in firing.sensors if has_channel(prediction, name)]
    if not names:
        raise LumenError(
            f"The {source} has none of the sensors of {describe(firing.run)}. It has "
            f"{', '.join(map(str, prediction.data_vars))}. Name its channels as in the log."
        )

    def predicted(name: str, unit: str = "") -> np.ndarray:
        values = channel_matrix(prediction, [name], [unit])[:, 0]
        return np.interp(np.round(times, 9), np.round(time_of(prediction), 9), values, np.nan, np.nan)

    trusted = ~(predicted("outside") > 0) if has_channel(prediction, "outside") else np.ones(len(times), bool)
    active = firing.active if firing.active.any() else ~firing.active
    window = max(int(_WINDOW * active.sum()), _FEWEST_SAMPLES)
    findings: list[ReviewFinding] = []
    envelopes, compared = [], np.zeros(len(times), bool)
    for name in names:
        expected, unit = predicted(name, firing.units[name]), firing.units[name]
        if not (known := np.isfinite(expected)).any():
            continue
        usual = max(_TOLERANCE * extent_of(expected), _OF_LEVEL[source] * np.abs(expected[known]).max())
        low, high = expected - tolerances.get(name, usual), expected + tolerances.get(name, usual)
        if (
            name not in tolerances
            and has_channel(prediction, f"{name}_low")
            and has_channel(prediction, f"{name}_high")
        ):
            given = predicted(f"{name}_low", unit), predicted(f"{name}_high", unit)
            low, high = (np.fmin(low, given[0]), np.fmax(high, given[1])) if source == "model" else given
        low = np.where(known, minimum_filter1d(np.nan_to_num(low, nan=np.inf), 2 * window + 1), np.nan)
        high = np.where(known, maximum_filter1d(np.nan_to_num(high, nan=-np.inf), 2 * window + 1), np.nan)
        envelopes.append(Envelope(source, name, firing.time, low, high))
        findings += _departure(firing, name, expected, envelopes[-1], trusted, window)
        compared |= known & trusted & np.isfinite(firing.column(name))
    share = compared[active].mean()
    doubts = [f"The {source} covers only {100 * share:.0f} % of the firing."] * bool(share < _COMPARED)
    return Assessment(findings, f"the {source}'s band", doubts, (), envelopes)


def _departure(
    firing: LoggedFiring, name: str, expected: np.ndarray, band: Envelope, trusted: np.ndarray, window: int
) -> Iterator[ReviewFinding]:
    values, unit = firing.column(name), firing.units[name]
    known = np.isfinite(values)
    weights = uniform_filter1d(known * 1.0, window)
    mean = uniform_filter1d(np.where(known, values, 0), window) / np.where(known, weights, np.nan)
    excess = np.maximum(mean - band.high, band.low - mean) - _NOISE * noise_of(values) / np.sqrt(window)
    for decisive in True, False:
        beyond = stretches_of((excess > 0) & (trusted == decisive))
        if len(beyond := beyond[np.diff(beyond).ravel() >= window]):
            first, end = beyond[0]
            worst, start = first + int(excess[first:end].argmax()), firing.at(first)
            own, usual = mean[worst], expected[worst]
            digits = digits_for(usual, own - usual)
            text = (
                f"{name} {'rose above' if own > usual else 'fell below'} the {band.source} at {seconds(start)}, in "
                f"{firing.phase_at(start).name}: {amount(own, unit, digits)} at {seconds(firing.at(worst))}, against "
                f"{amount(usual, unit, digits)}." + " The model was not trained there." * (not decisive)
            )
            size = float(excess[worst] / ((band.high - band.low)[worst] or 1.0))
            yield ReviewFinding("prediction", name, start, firing.at(beyond[-1, 1]), text, decisive, size)
            return
