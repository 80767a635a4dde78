"""Whether a data set can support a fit, and what to record if it cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id.datasets import Data, Runs, channel_matrix, read
from lumen_id.fitting._checks._delays import first_responses
from lumen_id.fitting._checks._excitation import (
    bandwidths,
    excitation_order,
    influence_p,
    moves_and_levels,
    redundancy,
)
from lumen_id.fitting._checks._feedback import THRESHOLD, feedback_strength
from lumen_id.fitting._data._preparation import check_names, prepare
from lumen_id.fitting._data._training import Training


@dataclass(frozen=True)
class Finding:
    """One piece of advice.

    Attributes:
        kind: ``constant``, ``weak``, ``collinear``, ``unexplained``, ``two-level``, ``feedback``
            or ``missing``.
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

    feedback, widths, (shares, partners) = (
        feedback_strength(training),
        bandwidths(training),
        redundancy(training),
    )
    moves, levels = zip(*(moves_and_levels(training, i) for i in commands), strict=True)
    figures = {
        "moves": moves,
        "levels": levels,
        "bandwidth": widths[commands] / ports.dt,
        "order": [excitation_order(training, i, widths[i]) for i in commands],
        "redundant": shares[commands],
        "feedback": feedback,
    }
    table = xr.Dataset(
        {name: ("input", np.array(row)) for name, row in figures.items()}, {"input": ports.commands.names}
    )
    onsets = first_responses(training, feedback=bool(feedback.max() > THRESHOLD))
    dead_times = xr.DataArray(
        np.maximum(onsets - 1, 0) * ports.dt, {"output": ports.outputs.names, "input": ports.commands.names}
    )

    findings = [
        Finding(
            "constant", name, True, f"'{name}' never changes. Leave it out, or add runs in which it varies."
        )
        for name in constant
    ]
    findings += _about_commands(table)
    names, tied = ports.inputs.names, shares > 0.95
    for i in np.flatnonzero(tied):
        if not (partners[i] < i and tied[partners[i]] and partners[partners[i]] == i):
            message = (
                f"{shares[i]:.1%} of '{names[i]}' follows from the other inputs, chiefly "
                f"'{names[partners[i]]}', so their effects cannot be told apart. "
                "Move them independently, or leave one out."
            )
            findings.append(Finding("collinear", names[i], True, message))
    findings += _about_influence(training, onsets, tied)
    return Advice(tuple(sorted(findings, key=lambda finding: not finding.serious)), table, dead_times)


def _constant(runs: Runs, names: list[str]) -> list[str]:
    low, high = np.full((2, len(names)), np.nan)
    for run in runs.lazily():
        values = channel_matrix(run, names)
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    return [name for name, same in zip(names, low == high, strict=True) if same]


def _about_commands(table: xr.Dataset) -> Iterator[Finding]:
    for name, row in table.to_dataframe().to_dict("index").items():
        if row["moves"] < 5:
            times = {0: "never moves within a run", 1: "moves only once"}.get(
                row["moves"], f"moves only {row['moves']} times"
            )
            message = (
                f"'{name}' {times}, which shows little of the dynamics. "
                "Record a sequence from `lumen-id excite`."
            )
            yield Finding("weak", name, True, message)
        elif row["order"] <= 4:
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
                f"'{name}' reacts to the outputs, so a controller was running. `fit` then uses the "
                "prediction error, which stays unbiased. Set points must move, "
                "or the data shows only the controller."
            )
            yield Finding("feedback", name, False, message)


def _about_influence(training: Training, onsets: np.ndarray, tied: np.ndarray) -> Iterator[Finding]:
    ports = training.ports
    felt = ~(influence_p(training) > 1e-3)
    felt[:, : len(ports.commands)] |= np.isfinite(onsets)
    for channel, seen in zip(ports.inputs, felt.any(axis=0) | tied, strict=True):
        if not seen:
            message = (
                f"No output responds to '{channel.name}' above the noise. "
                "Move it further, record for longer, or leave it out."
            )
            yield Finding("weak", channel.name, True, message)
    missing = np.sum([np.isnan(r.outputs).sum(axis=0) for r in training.records], axis=0) / training.samples
    for channel, seen, share in zip(ports.outputs, (felt | tied).any(axis=1), missing, strict=True):
        if not seen:
            message = (
                f"'{channel.name}' responds to no input above the noise. Check the sensor, or leave it out."
            )
            yield Finding("unexplained", channel.name, True, message)
        if share > 0.2:
            message = f"{share:.0%} of '{channel.name}' is missing. The fit skips those samples."
            yield Finding("missing", channel.name, False, message)
