"""The model that a design rests on: fitted or given, and refused if it is too poor to control with."""

from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id import fitting
from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.control._design._signals import choose_signals
from lumen_id.control._design._specification import Specification
from lumen_id.datasets import Runs, channel_matrix, channel_name
from lumen_id.datasets.internal import matching
from lumen_id.models import Channel, Channels, Model
from lumen_id.models.internal import input_matrix, output_matrix

# Errors are shares of an output's spread, beyond its sensor's noise.
_POOR = 0.5  # from which the model misses more than feedback can be tuned for
# Feedback removes an error that lasts for so many samples beyond the dead time. What counts then is the share of
# the output's changes over that time that the model misses.
_SLOW, _POOR_IN_CHANGES = 50, 0.7
_SAMPLES = 20_000  # the most on which a model is checked
_NOISE = 0.9  # the share of an output's spread from which its logs are only noise


def _check_logs(runs: Runs, asked: Specification) -> list[str]:
    """Refuse logs that cannot show what each command does. Returns the lesser advice on them."""
    inputs = [*asked.task.command_names, *asked.disturbances]
    findings = fitting.advise(runs, inputs=inputs, outputs=asked.task.tracked).findings
    for finding in findings:
        if finding.kind in ("constant", "collinear"):
            raise LumenError(f"No controller can be designed from these logs. {finding.message}")
    return [finding.message for finding in findings if finding.serious]


def fit_model(
    runs: Runs, asked: Specification, effort: str, seed: int, workers: Workers | int | None
) -> tuple[Specification, Model, list[str]]:
    """The task in the logs' spelling, a model for it, and advice on the logs."""
    asked = asked.spelled(partial(channel_name, runs[0]))
    advice = _check_logs(runs, asked)
    outputs, health = choose_signals(runs, asked)
    log.info(
        f"Fitting a model of {', '.join(outputs)}"
        + f", with the health factors {', '.join(health)}" * bool(health)
    )
    inputs = [*asked.task.command_names, *asked.disturbances]
    options = {"health": health, "auxiliary": [], "effort": effort, "seed": seed, "workers": workers}
    model = fitting.fit(runs, inputs=inputs, outputs=outputs, **options)  # type: ignore[arg-type]
    _check(model, runs, asked, model.summary["held_out"], disturbed=model.summary["verdict"] != "poor")
    return asked, model, advice


def spelled_as_in(model: Model, asked: Specification) -> Specification:
    names = [*model.ports.inputs.names, *model.ports.outputs.names]
    return asked.spelled(lambda name: next(iter(matching(name, names)), name))


def given_model(model: Model, runs: Runs, asked: Specification) -> Model:
    """``model``, once it has been checked against the task and the logs, with the ranges of those if it has none."""
    ports, inputs = model.ports, [*asked.task.command_names, *asked.disturbances]
    if sorted(ports.commands.names) != sorted(inputs):
        raise LumenError(
            f"The model takes {', '.join(ports.commands.names)}, and the task has {', '.join(inputs)}. List each "
            "of its inputs under [commands], or among the disturbances under [signals]."
        )
    if absent := [name for name in asked.watched if name not in ports.outputs.names]:
        raise LumenError(
            f"The model does not predict '{absent[0]}'. Fit it with that output, or leave out --model."
        )
    sample = _sample(runs)
    commands, outputs = (Channels(_ranged(c, sample) for c in own) for own in (ports.commands, ports.outputs))
    found = fitting.validate(model, sample)
    model = model.replace(ports=replace(ports, commands=commands, outputs=outputs))
    if found.failures:
        raise LumenError(f"The model cannot be used on these logs. {found.failures[0]}")
    errors = found.errors["rmse"].to_series().to_dict()
    fitted = model.summary.get("held_out", {})
    usual = all(errors[name] <= 2 * fitted.get(name, 0) for name in asked.task.tracked)
    _check(model, runs, asked, errors, disturbed=usual and model.summary.get("verdict") != "poor")
    return model


def _sample(runs: Runs) -> Runs:
    return runs[:: 1 + sum(runs.lengths) // _SAMPLES]


def _missed_changes(model: Model, runs: Runs, name: str, span: int) -> float:
    """The RMS error of an output's simulated changes over ``span`` samples, as a share of the logged ones."""
    j, squares = model.ports.outputs.names.index(name), np.zeros(2)
    with np.errstate(all="ignore"):  # the model may diverge, and the runs may be too short
        for run in _sample(runs):
            measured = output_matrix(model.ports, run)[:, j]
            both = np.c_[measured - model.simulate(input_matrix(model.ports, run))[:, j], measured]
            changes = (both[span:] - both[:-span])[np.isfinite(measured[span:] - measured[:-span])]
            squares += (changes**2 - 2 * model.ports.outputs[j].noise ** 2).sum(axis=0)
        return float(np.sqrt(np.maximum(squares[0], 0.0) / squares[1]))


def _ranged(channel: Channel, runs: Runs) -> Channel:
    if np.isfinite(channel.high - channel.low):
        return channel
    values = np.concatenate([channel_matrix(run, [channel.name], [channel.unit]) for run in runs])
    figures = {"low": np.nanmin, "high": np.nanmax, "nominal": np.nanmean, "scale": np.nanstd}
    return replace(channel, **{name: float(figure(values)) for name, figure in figures.items()})  # type: ignore[arg-type,operator]


def _check(
    model: Model, runs: Runs, asked: Specification, errors: dict[str, float], *, disturbed: bool
) -> None:
    """With ``disturbed``, the fit has put large errors down to disturbances, which feedback is there to reject."""
    task, ports = asked.task, model.ports
    for command in task.commands:
        logged = ports.commands[ports.commands.names.index(command.name)]
        if command.low >= logged.high or command.high <= logged.low:
            raise LumenError(_apart(f"The bounds of '{command.name}'", command.low, command.high, logged))
    for name, low, high in zip(task.tracked, task.references.low, task.references.high, strict=True):
        logged = ports.outputs[ports.outputs.names.index(name)]
        if (low > logged.high or high < logged.low) and not asked.extrapolate:
            raise LumenError(_apart(f"The set points of '{name}'", low, high, logged))
        own = np.sqrt(max(errors[name] ** 2 - logged.noise**2, 0.0)) / logged.scale
        span = int(_SLOW + ports.commands.delays.max() + logged.delay)
        if logged.noise > _NOISE * logged.scale:
            reason = f"the logs of '{name}' are nearly all noise. Move the commands further"
        elif not (
            own <= _POOR
            or disturbed
            or (
                logged.error_time > span * ports.dt
                and _missed_changes(model, runs, name, span) <= _POOR_IN_CHANGES
            )
        ):
            reason = (
                f"it misses '{name}' by {own:.0%} of its spread. Record longer and larger steps of each command, and "
                "name anything else that moves the plant among the disturbances under [signals]"
            )
        else:
            continue
        raise LumenError(f"The model is too poor to control with: {reason}.")


def _apart(what: str, low: float, high: float, logged: Channel) -> str:
    return (
        f"{what} are {low:g} to {high:g}, but the logs cover {logged.low:.4g} to {logged.high:.4g}"
        f"{f' {logged.unit}'.rstrip()}. Check the units, or record there."
    )
