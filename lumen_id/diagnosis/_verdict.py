"""A diagnosis in plain words."""

import json
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.diagnosis._fault_kinds import kind_of
from lumen_id.diagnosis._labels import UNKNOWN


def verdict(diagnosis: xr.Dataset) -> str:
    """What `diagnose` found in one run: which fault, how large, since when, and how surely."""
    if "findings" not in diagnosis.attrs:
        raise LumenError("A verdict needs the result of diagnose(diagnoser, run), or a .nc file of it.")
    time, alarm = diagnosis["time"].to_numpy(), diagnosis["alarm"].to_numpy() > 0
    findings = json.loads(diagnosis.attrs["findings"])
    sentences = [describe_finding(finding, diagnosis) for finding in findings]
    if not alarm.any():
        sentences.append("No fault found.")
    elif findings and not alarm[-1]:
        sentences.append(f"The alarm ended at {time[np.flatnonzero(alarm)[-1]]:.6g} s.")
    elif not findings:
        names, counts = np.unique(diagnosis["fault"].to_numpy()[alarm].astype(str), return_counts=True)
        sentences.append(
            f"No fault was confirmed, but {alarm.sum()} of {len(alarm)} samples raised an alarm, first at "
            f"{time[alarm.argmax()]:.6g} s and mostly as {names[counts.argmax()]}."
            + (" It was still up at the end." if alarm[-1] else "")
        )
    outside = 1 - float(diagnosis["capable"].mean())
    if not findings and outside > 0.05:
        sentences.append(f"For {outside:.0%} of the run the plant was outside what the healthy data covered.")
    return " ".join(sentences)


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
    rivals = (
        f" The data cannot tell it from {' or '.join(finding['group'][1:])}." if finding["group"][1:] else ""
    )
    return f"{what} {since} (probability {min(finding['probability'], 0.99):.0%}).{rivals}"
