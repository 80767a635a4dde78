"""Fitting a diagnoser."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lumen_id._arguments import as_seed
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, channel_matrix, read
from lumen_id.diagnosis._capability._capability import learn_capability
from lumen_id.diagnosis._gaps import usual_gaps
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._threshold import check_false_alarm_rate
from lumen_id.diagnosis._training._calibration import calibrate
from lumen_id.diagnosis._training._candidates import choose_method, signals
from lumen_id.diagnosis._training._labelled import learn_labels
from lumen_id.diagnosis._training._misfire import notices_misfire
from lumen_id.diagnosis._training._selection import prepare
from lumen_id.estimators.internal import drop_glitches
from lumen_id.models import Model
from lumen_id.models.internal import as_model


def fit_diagnoser(
    data: Data,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    label: str | None = None,
    model: Model | PathLike | None = None,
    valves: Mapping[str, tuple[str, str | None]] | None = None,
    false_alarm_rate: float = 1e-4,
    classifier: Any = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> Diagnoser:
    """Learn a plant's healthy behaviour, calibrate the alarm, and learn any labelled faults.

    The healthy data should look like service: the same controller, operating range and scatter between runs.
    Bad samples are left out, and listed in ``summary["outliers"]``. Long idling is thinned, as in `fit`.

    Args:
        inputs: The commands. They default to the channels with that role, and there may be none.
        outputs: The sensors. They default to the other channels with that role.
        label: The channel that names each sample's fault, or says ``healthy``. Without, all data is healthy.
        model: A model of the plant. Its health inputs become faults that need no examples.
            Without, one is fitted.
        valves: The command and position sensor of each valve, by name.
            ``u_NAME`` and ``x_NAME`` pair by default.
        false_alarm_rate: The share of healthy samples that may raise an alarm.
            It is calibrated on held-out runs.
        classifier: A scikit-learn classifier for the labelled faults.
    """
    check_false_alarm_rate(false_alarm_rate)
    model, seed, workers = None if model is None else as_model(model), as_seed(seed), as_workers(workers)

    # Prepare the data: by the signals alone, then with a first model.
    healthy = prepare(read(data), inputs, outputs, label, model)
    method, outliers = choose_method(healthy, model, valves, seed, workers), healthy.outliers
    stretches = drop_glitches(method.model, healthy.stretches, outliers, method.noise)
    series = signals(method.model, stretches)
    gaps = usual_gaps([channel_matrix(stretch, healthy.outputs) for stretch in healthy.logged])

    # Propose, train and score the candidates. Choose the first whose limits would not let a misfire pass.
    for trial in method.trials(stretches):
        diagnoser = replace(trial.diagnoser, limits=calibrate(trial, series, gaps, false_alarm_rate))
        if (noticed := notices_misfire(diagnoser, series)) is not False:
            break

    # Report. A model's problems would be the cause of a failure, and every verdict names them.
    held_out = len(trial.held_out)
    if noticed is False and not diagnoser.problems:
        raise LumenError(
            f"The fit failed: the limits that {held_out} held-out samples support are so wide that a plant which "
            f"does not respond to {', '.join(healthy.inputs)} would pass as healthy. Add healthy runs, leave out "
            "any that are not, or allow a higher false-alarm rate."
        )
    log.info(
        f"Calibrated for false alarms on {100 * false_alarm_rate:g} % of samples, from {held_out} held-out ones"
    )
    summary = {
        "false_alarm_rate": false_alarm_rate,
        "healthy_samples": sum(len(readings) for _, readings in series),
        "held_out_samples": held_out,
        "outliers": outliers,
        "notices_misfire": noticed,
    }

    # Add what rests on the calibrated diagnoser: the names of labelled faults, and the capability.
    examples = learn_labels(diagnoser, healthy.runs, label, classifier, seed, workers) if label else None
    channels = healthy.inputs, healthy.outputs, list[str]()
    capability = learn_capability(stretches, healthy.logged, channels, diagnoser.model, seed=seed)
    return replace(diagnoser, summary=summary, examples=examples, capability=capability)
