"""A diagnosis in plain words."""

import json
from typing import Any

import numpy as np
import xarray as xr

from lumen_id.diagnosis._diagnoser._fault_kinds import kind_of
from lumen_id.diagnosis._labels import SEPARATOR, UNKNOWN
from lumen_id.diagnosis._offline._assessment import (
    by_step,
    describe_outside,
    describe_undecided,
    faults_of,
    obstacles,
    plant_alarms,
    share_outside,
    share_undecided,
    status,
)

_WORTH_A_WORD = 0.05  # the share of a run outside the healthy data
_SUREST = 0.99  # the highest probability that is stated


def verdict(diagnosis: xr.Dataset) -> str:
    """What `diagnose` found in one run: which fault, how large, since when, and how surely.

    A run in which the lack of an alarm shows nothing is "Not assessed", with the reason. Any problems of the
    diagnoser's model follow.
    """
    words, problems = _outcome(by_step(diagnosis)), json.loads(diagnosis.attrs.get("problems", "[]"))
    return " ".join([words, "The model has problems:", *problems]) if problems else words


def _outcome(diagnosis: xr.Dataset) -> str:
    findings, found, reasons = faults_of(diagnosis), status(diagnosis), obstacles(diagnosis)
    time, alarm = diagnosis["time"].to_numpy(), plant_alarms(diagnosis)
    sentences = [describe_finding(finding, diagnosis) for finding in findings]
    if findings and alarm.any() and not diagnosis["alarm"][-1]:
        sentences.append(f"The alarm ended at {time[np.flatnonzero(alarm)[-1]]:.6g} s.")
    elif not findings and alarm.any():
        names, counts = np.unique(diagnosis["fault"].to_numpy()[alarm].astype(str), return_counts=True)
        sentences.append(
            ("" if found == "fault" else "No fault was confirmed, but ")
            + f"{alarm.sum()} of {len(alarm)} samples raised an alarm, first at "
            f"{time[alarm.argmax()]:.6g} s and mostly as {names[counts.argmax()]}."
            + (" It was still up at the end." if alarm[-1] else "")
        )
    if found == "fault" and "why" in diagnosis and alarm.any():
        sentences += _why(diagnosis, alarm)
    if found == "not assessed":
        return " ".join(["Not assessed.", *reasons, *sentences])
    if found == "fault":
        # A fault takes the plant outside the healthy data, so that is no news.
        return " ".join(
            [*sentences, *obstacles(diagnosis.assign(capable=xr.ones_like(diagnosis["capable"])))]
        )
    sentences = sentences or ["No fault found."]
    if (undecided := share_undecided(diagnosis)) >= _WORTH_A_WORD / 10:
        sentences.append(describe_undecided(undecided, diagnosis))
    elif (outside := share_outside(diagnosis)) > _WORTH_A_WORD:
        sentences.append(describe_outside(outside))
    return " ".join(sentences)


def _why(diagnosis: xr.Dataset, alarm: np.ndarray) -> list[str]:
    """The sensors that contribute, at the sample with the median score of those under an alarm."""
    rows = np.flatnonzero(alarm)
    row = rows[np.argsort(diagnosis["score"].to_numpy()[rows])[len(rows) // 2]]
    why = str(diagnosis["why"].to_numpy()[row]).replace(SEPARATOR, "; ")
    return [f"At {diagnosis['time'].to_numpy()[row]:.6g} s, {why}."] if why else []


def describe_finding(finding: dict[str, Any], diagnosis: xr.Dataset) -> str:
    name, kind = finding["name"], kind_of(finding["mode"])
    since = f"from {finding['onset']:.6g} s"
    if name == UNKNOWN:
        return f"A fault that fits no known pattern, {since}."
    # A label may have taken the place of the name that the hypothesis gave.
    if kind and name.startswith(kind.prefix) and (kind.prefix or name in diagnosis):
        part = name.removeprefix(kind.prefix)
        unit = diagnosis[f"residual_{part}"].attrs["units"] if f"residual_{part}" in diagnosis else ""
        what = kind.words(part, finding["size"], unit)
    else:
        what = f"Fault {name}"
    rivals = " or ".join(finding["group"][1:])
    caveat = f" The data cannot tell it from {rivals}." if rivals else ""
    return f"{what} {since} (probability {min(finding['probability'], _SUREST):.0%}).{caveat}"
