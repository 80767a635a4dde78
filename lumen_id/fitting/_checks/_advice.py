"""Whether a data set can support a fit, and what to record if it cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._threads import one_thread
from lumen_id.datasets import Data, Runs, channel_matrix, read
from lumen_id.fitting._checks import _excitation as excitation
from lumen_id.fitting._checks._delays import first_responses
from lumen_id.fitting._checks._feedback import THRESHOLD, find_feedback
from lumen_id.fitting._data._preparation import check_names, prepare
from lumen_id.fitting._data._training import Training

_COLLINEAR = 0.95  # of an input's variance, explained by the others
_FEWEST_MOVES, _POOR_ORDER = 5, 4  # the latter is the order of excitation of two sines
_NO_INFLUENCE = 1e-3  # a p-value
_MUCH_MISSING = 0.2  # of an output's samples


@dataclass(frozen=True)
class Finding:
    """One piece of advice.

    Attributes:
        kind: ``constant``, ``weak``, ``collinear``, ``unexplained``, ``two-level``, ``feedback`` or ``missing``.
        serious: Whether a model fitted to this data is likely to be wrong.
    """

    kind: str
    channel: str
    serious: bool
    message: str


@dataclass(frozen=True)
class Advice:
    """What `advise` found.

    Attributes:
        findings: The serious ones first.
        inputs: By command: its ``moves`` of a tenth of its range (counted up to 1000), the ``levels`` it
            dwells at (of 20), its ``bandwidth`` in Hz, its excitation ``order`` (up to 12), the share of it
            that is ``redundant`` with other inputs, and the share that is ``feedback`` from the outputs.
        dead_times: Seconds from each command to each output's first response, less the one sample that any
            sampled system takes. NaN where no clear onset shows.
    """

    findings: tuple[Finding, ...]
    inputs: xr.Dataset
    dead_times: xr.DataArray

    @property
    def ok(self) -> bool:
        """Whether nothing serious was found."""
        return not any(finding.serious for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "inputs": self.inputs.to_dataframe().to_dict("index"),
            "dead_times_s": {str(row["output"].item()): row.to_series().to_dict() for row in self.dead_times},
        }


@one_thread()
def advise(
    data: Data, *, inputs: Sequence[str], outputs: Sequence[str], health: Sequence[str] = ()
) -> Advice:
    """Check ``data`` before a fit: weak or collinear excitation, dead times and feedback.

    As in `fit`, bad samples are left out and long idling is thinned.
    """
    inputs, outputs, health = check_names(inputs, outputs, health)
    runs = read(data)
    constant = _constant(runs, [*inputs, *outputs, *health])
    varying = [[name for name in group if name not in constant] for group in (inputs, outputs, health)]
    # With nothing left that varies, the refusal that a fit would give is the advice.
    training = prepare(runs, *varying) if all(varying[:2]) else prepare(runs, inputs, outputs, health)
    ports, commands = training.ports, range(len(training.ports.commands))
    feedback, widths = find_feedback(training).strength, excitation.bandwidths(training)
    shares, partners = excitation.collinearity(training)
    moves, levels = zip(*(excitation.moves_and_levels(training, i) for i in commands), strict=True)
    figures = {
        "moves": moves,
        "levels": levels,
        "bandwidth": widths[commands] / ports.dt,
        "order": [excitation.excitation_order(training, i, widths[i]) for i in commands],
        "redundant": shares[commands],
        "feedback": feedback,
    }
    axes = {"output": ports.outputs.names, "input": ports.commands.names}
    table = xr.Dataset({key: ("input", [*row]) for key, row in figures.items()}, {"input": axes["input"]})
    onsets, tied = first_responses(training, feedback=bool(feedback.max() > THRESHOLD)), shares > _COLLINEAR
    remedy = "Leave it out, or add runs in which it varies."
    findings = [Finding("constant", name, True, f"'{name}' never changes. {remedy}") for name in constant]
    findings += [*_about_commands(table), *_about_collinearity(ports.inputs.names, shares, partners)]
    findings += _about_influence(training, onsets, tied)
    findings.sort(key=lambda finding: not finding.serious)
    return Advice(tuple(findings), table, xr.DataArray(np.maximum(onsets - 1, 0) * ports.dt, axes))


def _about_collinearity(names: list[str], shares: np.ndarray, partners: np.ndarray) -> Iterator[Finding]:
    for i, (name, partner) in enumerate(zip(names, partners, strict=True)):
        told = partner < i and shares[partner] > _COLLINEAR and partners[partner] == i
        if shares[i] > _COLLINEAR and not told:
            message = (
                f"{shares[i]:.1%} of '{name}' follows from the other inputs, chiefly '{names[partner]}', so their "
                "effects cannot be told apart. Move them independently, or leave one out."
            )
            yield Finding("collinear", name, True, message)


def _constant(runs: Runs, names: list[str]) -> list[str]:
    low, high = np.full((2, len(names)), np.nan)
    for run in runs.lazily():
        values = channel_matrix(run, names)
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    return [name for name, same in zip(names, low == high, strict=True) if same]


def _about_commands(table: xr.Dataset) -> Iterator[Finding]:
    for name, row in table.to_dataframe().to_dict("index").items():
        if (n := row["moves"]) < _FEWEST_MOVES:
            times = {0: "never moves within a run", 1: "moves only once"}.get(n, f"moves only {n} times")
            advice = "which shows little of the dynamics. Record a sequence from `lumen-id excite`."
            yield Finding("weak", name, True, f"'{name}' {times}, {advice}")
        elif row["order"] <= _POOR_ORDER:
            message = (
                f"'{name}' holds no more than {'one frequency' if row['order'] <= 2 else 'two frequencies'}, "
                "so the response at others stays unknown. Record a multisine or steps from `lumen-id excite`."
            )
            yield Finding("weak", name, True, message)
        elif row["levels"] <= 2:
            message = (
                f"'{name}' takes only two levels, so a nonlinear model must guess what lies between. "
                "Vary the amplitude."
            )
            yield Finding("two-level", name, False, message)
        if row["feedback"] > THRESHOLD:
            message = (
                f"'{name}' reacts to the outputs, so a controller was running. `fit` then judges mostly by the "
                "prediction error, which stays unbiased. Set points must move, or the data shows only the controller."
            )
            yield Finding("feedback", name, False, message)


def _about_influence(training: Training, onsets: np.ndarray, tied: np.ndarray) -> Iterator[Finding]:
    ports = training.ports
    felt = ~(excitation.influence_p(training) > _NO_INFLUENCE)
    felt[:, : len(ports.commands)] |= np.isfinite(onsets)
    for channel, seen in zip(ports.inputs, felt.any(axis=0) | tied, strict=True):
        if not seen:
            remedy = "Move it further, record for longer, or leave it out."
            message = f"No output responds to '{channel.name}' above the noise. {remedy}"
            yield Finding("weak", channel.name, True, message)
    missing = np.sum([np.isnan(s.outputs).sum(axis=0) for s in training.segments], axis=0) / training.samples
    for name, seen, share in zip(ports.outputs.names, (felt | tied).any(axis=1), missing, strict=True):
        if not seen:
            message = f"'{name}' responds to no input above the noise. Check the sensor, or leave it out."
            yield Finding("unexplained", name, True, message)
        if share > _MUCH_MISSING:
            message = f"{share:.0%} of '{name}' is missing. The fit skips those samples."
            yield Finding("missing", name, False, message)
