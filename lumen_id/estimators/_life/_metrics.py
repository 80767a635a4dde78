"""The metrics of a campaign's review, as the history that `life` works on."""

import json
from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import channel_matrix, channel_name, describe, has_channel, make_run
from lumen_id.datasets.internal import robust_std

_NEW = 3  # firings whose median is the value when new


def metric_history(table: xr.Dataset, metrics: Sequence[str]) -> xr.Dataset:
    """These metrics against the firing's number, with the attributes that `health_history` gives."""
    names = [channel_name(table, metric) for metric in metrics]
    numbers, values = table["time"].values, channel_matrix(table, names)
    labels = table["firing"].values if has_channel(table, "firing") else [f"{number:g}" for number in numbers]
    known = [column[np.isfinite(column)] for column in values.T]
    if few := [name for name, own in zip(names, known, strict=True) if len(own) < 2]:
        raise LumenError(f"'{few[0]}' has fewer than two values in {describe(table)}. Add more firings.")
    scatter = {
        name: float(robust_std(np.diff(own)) / np.sqrt(2)) for name, own in zip(names, known, strict=True)
    }
    firings = []
    for label, row in zip(labels, values, strict=True):
        lacking = ", ".join(name for name, value in zip(names, row, strict=True) if np.isnan(value))
        firings.append(
            {"name": str(label), "duration_s": np.nan, "health": dict(zip(names, row.tolist(), strict=True))}
            | {"health_std": scatter, "jumps": [], "gaps": [], "outliers": {}, "extrapolated": False}
            | {"not_assessed": f"It has no {lacking}." * bool(lacking)}
        )
    found = {"firings": firings, "order": {"basis": "the review's order", "firings": list(map(str, labels))}}
    found |= {key: [] for key in ("skipped", "unread", "unobserved", "inseparable", "model_problems")}
    history = make_run(
        numbers,
        dict(zip(names, values.T, strict=True)) | {"firing": np.array(labels)},
        name=table.attrs["name"],
        units={name: table[name].attrs.get("units", "") for name in names},
        roles=dict.fromkeys(names, "sensor"),
        metadata={"clock": "firings"} | {key: json.dumps(value) for key, value in found.items()},
    )
    for name, own in zip(names, known, strict=True):
        history[name].attrs["nominal"] = float(np.median(own[:_NEW]))
    return history
