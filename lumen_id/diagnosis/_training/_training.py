"""Fitting a diagnoser."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, Runs, channel_matrix, read, sample_time
from lumen_id.diagnosis._capability._capability import learn_capability
from lumen_id.diagnosis._detector import Signals
from lumen_id.diagnosis._detectors._table import DETECTORS
from lumen_id.diagnosis._diagnoser._archive import Archive
from lumen_id.diagnosis._gaps import usual_gaps
from lumen_id.diagnosis._labels import run_labels
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._race._cross_fit import HeldOut, cross_fit
from lumen_id.diagnosis._race._race import FilterEntry, Outcome, race
from lumen_id.diagnosis._threshold import MOST_FALSE_ALARMS, check_false_alarm_rate
from lumen_id.diagnosis._training._calibration import Trial, calibrate, widened
from lumen_id.diagnosis._training._candidates import Method, signals
from lumen_id.diagnosis._training._labelled import learn_labels
from lumen_id.diagnosis._training._misfire import notices_misfire
from lumen_id.diagnosis._training._recognition import learn_recogniser
from lumen_id.diagnosis._training._repeated import learn_run_wise
from lumen_id.diagnosis._training._selection import Request, prepare
from lumen_id.diagnosis._training._support import describe_support, find_rivals
from lumen_id.estimators.internal import drop_glitches, logged_signals
from lumen_id.models import Model
from lumen_id.models.internal import as_model

_FALSE_ALARM_RATE = 1e-4
_RACE_VALUES, _RACE_RUNS = (
    600_000,
    10,
)  # the detectors learn from at most so many values, in at least so many runs


@one_thread()
def fit_diagnoser(
    data: Data,
    *,
    inputs: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    label: str | None = None,
    model: Model | PathLike | None = None,
    valves: Mapping[str, tuple[str, str | None]] | None = None,
    false_alarm_rate: float = _FALSE_ALARM_RATE,
    false_alarms_per_hour: float | None = None,
    time_step: float | None = None,
    classifier: Any = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> Diagnoser:
    """Learn a plant's healthy behaviour, calibrate the alarm, and learn any labelled faults.

    A filter on a model and several data-driven detectors race on held-out healthy runs. ``summary`` says which
    were kept, and what the data support. Bad samples are left out, and listed in ``summary["outliers"]``.
    Long idling is thinned, as in `fit`.

    Args:
        inputs: The commands. They default to the channels with that role, and there may be none.
        conditions: Measured channels that explain the sensors and are not under test, such as ambient temperature.
        outputs: The sensors. They default to the other channels with that role.
        label: The channel that names each sample's fault, or says ``healthy``. Without, all data is healthy.
        model: A model of the plant. Its health inputs become faults that need no examples.
            Without, one is fitted.
        valves: The command and position sensor of each valve, by name.
            ``u_NAME`` and ``x_NAME`` pair by default.
        false_alarm_rate: The share of healthy samples that may raise an alarm.
            It is calibrated on held-out runs.
        false_alarms_per_hour: The most alarms in a healthy hour, in place of that share.
        time_step: The seconds over which samples are averaged. The default is the model's sample time, or
            follows from the plant's time scale.
        classifier: A scikit-learn classifier for the labelled faults.

    Example:
        >>> import lumen_id
        >>> import numpy as np
        >>> from lumen_id.datasets import make_run
        >>> noise = np.random.default_rng(0).normal(size=(3, 2000))
        >>> run = make_run(np.arange(2000), {"flow": 50 + noise[0], "power": 20 + noise[0] + 0.1 * noise[1]})
        >>> diagnoser = lumen_id.fit_diagnoser(run)
        >>> diagnoser.labels
        ['healthy', 'sensor_flow', 'sensor_power', 'unknown']
    """
    check_false_alarm_rate(false_alarm_rate)
    given, seed, workers = None if model is None else as_model(model), as_seed(seed), as_workers(workers)
    healthy = prepare(runs := read(data), Request(inputs, conditions, outputs, label), given, time_step)
    rate, step = false_alarm_rate, sample_time(healthy.stretches[0])
    if false_alarms_per_hour is not None:  # an alarm lasts at least one step
        hourly = number(
            "The false alarms per hour", false_alarms_per_hour, 1e-9, 3600 * MOST_FALSE_ALARMS / step
        )
        rate = float(hourly) * step / 3600

    # Where the run-wise model leads, the others judge only runs that leave its sequence, and a quick model serves.
    run_wise = learn_run_wise(healthy, given, runs, label, rate, seed)
    if run_wise and classifier is not None:
        run_wise = replace(run_wise, leads=False)
    in_reserve = bool(run_wise and run_wise.leads)

    # Fit the candidates. A model shows the bad samples that the signals alone do not.
    method = Method(
        healthy.inputs, healthy.outputs, tuple(healthy.conditions), valves, healthy.pace, seed, workers
    )
    model, noise = (given, None) if given else method.identify(healthy.stretches, quick=in_reserve)
    stretches = drop_glitches(model, healthy.stretches, healthy.outliers, noise)
    series = signals(model, stretches)
    gaps = usual_gaps([channel_matrix(stretch, healthy.outputs) for stretch in healthy.logged])
    spans, held = _cross_fit_detectors(model, stretches, seed, workers)

    inside = [np.ones(len(readings), bool) for _, readings in series]
    for (k, rows), own in zip(spans, held.inside, strict=True):
        inside[k][rows] = own

    def calibrated(trial: Trial) -> tuple[Diagnoser, Outcome]:
        limits = calibrate(trial, series, np.concatenate(inside), gaps, rate)
        counted = [ratios * own for ratios, own in zip(trial.ratios(limits), inside, strict=True)]
        parts = ([own[k][rows] for k, rows in spans] for own in (counted, trial.residuals, trial.free))
        outcome = race(held, FilterEntry(model, *parts), rate, keep_all=bool(label), seed=seed)
        limits = widened(limits, outcome.factor, outcome.distance_factor)
        leads = outcome.filter_leads
        return replace(trial.diagnoser, limits=limits, panel=outcome.panel, filter_leads=leads), outcome

    # Race them. A model does best on the runs that it was fitted on, so once it loses, its cross-fit stops.
    # Take the first form of the filter with which a misfire would not pass.
    for trial in method.trials(model, noise, stretches):
        diagnoser, outcome = calibrated(trial)
        folds = iter(()) if given else method.cross_fitted(trial, stretches)
        while outcome.filter_leads and (fold := next(folds, None)):
            diagnoser, outcome = calibrated(trial := fold)
        if (noticed := notices_misfire(diagnoser, series)) is not False or not outcome.filter_leads:
            break

    # Report. A model's problems would be the cause of a failure, and every verdict names them.
    held_out = sum(map(len, held.runs)) if not outcome.filter_leads else int(sum(map(np.sum, trial.held)))
    if noticed is False and outcome.filter_leads and not diagnoser.problems:
        raise LumenError(
            f"The fit failed: the limits that {held_out} held-out samples support are so wide that a plant which "
            f"does not respond to {', '.join(healthy.inputs)} would pass as healthy. Add healthy runs, leave out "
            "any that are not, or allow a higher false-alarm rate."
        )
    log.info(f"Calibrated for false alarms on {100 * rate:g} % of samples, from {held_out} held-out ones")
    diagnoser = replace(diagnoser, rivals=find_rivals(diagnoser, series))
    summary = describe_support(diagnoser, outcome, series, rate) | {
        "healthy_samples": sum(len(readings) for _, readings in series),
        "held_out_samples": held_out,
        "outliers": healthy.outliers,
        "notices_misfire": noticed,
    }

    # Add what rests on the calibrated diagnoser: the names of labelled faults, and the capability.
    if label and not in_reserve:
        diagnoser = _with_labels(diagnoser, outcome, healthy.runs, label, rate, (classifier, seed, workers))
    channels = healthy.inputs, healthy.outputs, list[str]()
    capability = learn_capability(stretches, healthy.logged, channels, model, seed=seed)
    options = {"own_model": not given, "seed": seed}
    archive = Archive.of(healthy.runs, model.ports, label, options)
    return replace(
        diagnoser,
        summary=summary,
        capability=capability,
        constants=healthy.constants,
        stride=healthy.stride,
        archive=archive,
        run_wise=run_wise,
    )


def _cross_fit_detectors(
    model: Model, stretches: list[xr.Dataset], seed: int, workers: Workers
) -> tuple[list[tuple[int, slice]], HeldOut]:
    """The parts of the stretches that the detectors learn from, and their held-out residuals.

    A model's health inputs declare wear that is no fault. The detectors would take it for one, so none enters.
    """
    ports, lengths = model.ports, np.array([stretch.sizes["time"] for stretch in stretches])
    most = _RACE_VALUES // (len(ports.commands) + len(ports.outputs))
    lengths = np.minimum(lengths, most // min(len(lengths), _RACE_RUNS))
    count = min(len(lengths), max(int(most / lengths.mean()), _RACE_RUNS))
    spans = [(k, slice(lengths[k])) for k in np.linspace(0, len(lengths) - 1, count).astype(int).tolist()]
    runs = [np.hstack(logged_signals(model, stretches[k]))[rows] for k, rows in spans]
    names, own = [stretches[k].attrs["name"] for k, _ in spans], (ports.commands.names, ports.outputs.names)
    return spans, cross_fit(
        {} if ports.health else DETECTORS, runs, names, Signals(*own, ports.dt), seed, workers
    )


def _with_labels(
    diagnoser: Diagnoser,
    outcome: Outcome,
    runs: Runs,
    label: str,
    rate: float,
    options: tuple[Any, int, Workers],
) -> Diagnoser:
    examples, accuracy = None, 0.0
    if diagnoser.filter_leads:
        examples, accuracy = learn_labels(replace(diagnoser, panel=None), runs, label, *options)
    labelled = [
        (np.hstack(logged_signals(diagnoser.model, run)), run_labels(run, label).astype(str)) for run in runs
    ]
    recogniser = learn_recogniser(outcome.panel, outcome.held, labelled, accuracy, rate, options)
    return replace(diagnoser, examples=examples, recogniser=recogniser)
