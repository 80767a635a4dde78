"""A diagnosis in plain words."""

import json
import math
from typing import Any

import numpy as np
import xarray as xr

from lumen_id.diagnosis._hypotheses import UNKNOWN


def verdict(diagnosis: xr.Dataset) -> str:
    """What `diagnose` found in one run: which fault, how large, since when, and how surely."""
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
    name, mode, size = finding["name"], finding["mode"], finding["size"]
    since = f"from {finding['onset']:.6g} s"
    if name == UNKNOWN:
        return f"A fault that fits no known pattern, {since}."
    kind, _, part = name.partition("_")
    if kind == "sensor" and f"residual_{part}" in diagnosis and mode:
        amount = f"{abs(size):.3g} {diagnosis[f'residual_{part}'].attrs['units']}".strip()
        side = "high" if size > 0 else "low"
        states = {
            "gain": f"reads {abs(size):.1%} {side}",
            "bias": f"reads {amount} {side}",
            "drift": f"drifts, to {amount} {side},",
            "missing": "gives no valid reading",
        }
        what = f"Sensor {part} {states.get(mode, 'is frozen')}"
    elif kind == mode == "stuck":
        what = f"Valve {part} is stuck at {size:.3g}"
    elif kind == mode == "slow":
        what = f"Valve {part} is slow"
    elif name in diagnosis and mode in ("jump", "ramp") and math.isfinite(size):
        what = f"{name} {'jumped' if mode == 'jump' else 'ramped'} by {size:+.3g}"
    else:
        what = f"Fault {name}"
    rivals = (
        f" The data cannot tell it from {' or '.join(finding['group'][1:])}." if finding["group"][1:] else ""
    )
    return f"{what} {since} (probability {min(finding['probability'], 0.99):.0%}).{rivals}"
