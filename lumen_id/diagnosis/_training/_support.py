"""What a diagnoser's data support: its false-alarm rate, the smallest faults that it finds, and which look alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from lumen_id.diagnosis._diagnoser._fault_kinds import BIAS
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import trace_runs
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._panel._panel import Panel
from lumen_id.diagnosis._race._race import Outcome
from lumen_id.estimators.internal import Series
from lumen_id.models.internal import held

_ALIKE = 0.98  # the cosine between the effects of two faults from which they cannot be told apart
# The cosine from which a factor looks like a sensor's drift: a health input, and a command's effectiveness, which
# only resembles the faults that it stands for.
_RIVAL, _GENERIC_RIVAL = 0.96, 0.9
_PROBE = 600  # samples over which effects are compared
_QUICK = 2  # the chart on which the panel's signatures are compared


def describe_support(
    diagnoser: Diagnoser, outcome: Outcome, series: Sequence[Series], rate: float
) -> dict[str, Any]:
    """A part of the diagnoser's ``summary``. A size is in the terms of the fault's mode, and a rate per second."""
    probe, outputs = _probe(series), diagnoser.model.ports.outputs.names
    smallest = _filter_sizes(diagnoser, probe) if diagnoser.filter_leads else {}
    for mode, sizes in zip((BIAS.mode, "noise"), outcome.smallest.tolist(), strict=True):
        for name, size in zip(outputs, sizes, strict=True):
            if np.isfinite(size):
                own = smallest.setdefault(BIAS.prefix + name, {})
                own[mode] = min(size, own.get(mode, np.inf))
    effects = (
        _filter_effects(diagnoser, probe[0]) if diagnoser.filter_leads else _panel_effects(outcome.panel)
    )
    return {
        "false_alarm_rate": rate,
        "false_alarm_interval": [min(outcome.interval[0], rate), max(outcome.interval[1], rate)],
        "detectors": ["filter"] * diagnoser.filter_leads + list(outcome.panel.detectors),
        "smallest_faults": smallest,
        "inseparable": _alike(*effects, diagnoser.rivals),
    }


def find_rivals(diagnoser: Diagnoser, series: Sequence[Series]) -> dict[str, list[str]]:
    """`MonitorDesign.rivals`."""
    if not diagnoser.filter_leads:
        return {}
    names, effects = _filter_effects(diagnoser, _probe(series)[0])
    outputs = diagnoser.model.ports.outputs.names
    squares = (np.nan_to_num(effects).reshape(len(names), -1, len(outputs)) ** 2).sum(axis=1)
    cosine = _RIVAL if diagnoser.model.ports.health else _GENERIC_RIVAL
    mostly = squares > cosine**2 * squares.sum(axis=1, keepdims=True)
    factors = [i for i, name in enumerate(names) if name in diagnoser.tracked.ports.health.names]
    return {y: own for j, y in enumerate(outputs) if (own := [names[i] for i in factors if mostly[i, j]])}


def _probe(series: Sequence[Series]) -> Series:
    commands, readings = max(series, key=lambda pair: len(pair[1]))
    return commands[:_PROBE], readings[:_PROBE]


def _filter_sizes(diagnoser: Diagnoser, probe: Series) -> dict[str, dict[str, float]]:
    """The size whose evidence reaches its threshold, at the information that its hypothesis usually gathers."""
    plain = replace(diagnoser, panel=None)
    ((information,),) = trace_runs(plain, _information, [probe], None)
    usual, found = np.median(information[len(information) // 2 :], axis=0), dict[str, dict[str, float]]()
    for (name, kind, hypothesis), threshold, known in zip(
        diagnoser.candidates, diagnoser.limits.hypotheses, usual, strict=True
    ):
        if known > 0 and not kind.holds:
            size = np.sqrt((2 * threshold + np.log1p(known * hypothesis.std**2)) / known)
            own = found.setdefault(name, {})
            size = kind.size(float(size), 0, 0.0) / plain.model.ports.dt**kind.grows
            own[kind.mode] = min(size, own.get(kind.mode, np.inf))
    return found


def _information(monitor: Monitor, _: object) -> tuple[np.ndarray]:
    state = monitor.pipeline.filter.bank.state
    return (state.information.reshape(len(state.evidence), -1).max(axis=1),)


def _filter_effects(diagnoser: Diagnoser, commands: np.ndarray) -> tuple[list[str], np.ndarray]:
    """What each health factor, and a bias or a gain of each sensor, do to the whitened open-loop residuals."""
    model, ports = diagnoser.tracked, diagnoser.tracked.ports
    nominal = np.c_[held(commands), np.tile(ports.health.array("nominal"), (len(commands), 1))]
    healthy, names, effects = model.simulate(nominal), [], []
    for i, factor in enumerate(ports.health, len(ports.commands)):
        if factor.name in diagnoser.labels:
            names.append(factor.name)
            effects.append(model.simulate(nominal + factor.scale * np.eye(nominal.shape[1])[i]) - healthy)
    for name, unit in zip(ports.outputs.names, np.eye(len(ports.outputs)), strict=True):
        names += 2 * [BIAS.prefix + name]
        effects += [unit * np.ones_like(healthy), unit * healthy]
    scale = np.sqrt(np.diag(diagnoser.limits.residual_covariance))
    return names, (np.array(effects) / scale).reshape(len(names), -1)


def _panel_effects(panel: Panel) -> tuple[list[str], np.ndarray]:
    names = [BIAS.prefix + panel.signals.outputs[j] if j >= 0 else UNKNOWN for j in panel.causes.tolist()]
    return names, panel.signatures / panel.limits.limits[_QUICK]


def _alike(names: list[str], effects: np.ndarray, rivals: dict[str, list[str]]) -> list[list[str]]:
    """The groups of names that are joined by effects of the same direction."""
    effects = np.nan_to_num(effects, posinf=0.0, neginf=0.0)
    directions = effects / (np.linalg.norm(effects, axis=1, keepdims=True) + np.finfo(float).tiny)
    linked = (np.abs(directions @ directions.T) > _ALIKE) | np.equal.outer(names, names)
    for sensor, factors in rivals.items():
        linked[names.index(BIAS.prefix + sensor), np.isin(names, factors)] = True
    count, components = connected_components(linked, directed=False)
    groups = [list(dict.fromkeys(np.array(names)[components == c].tolist())) for c in range(count)]
    return [group for group in groups if len(group) > 1]
