"""What a diagnosis shows: a fault, none, or too little to say."""

import json
from typing import Literal

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis._capability._kernel import FORGOTTEN, LEAD_IN
from lumen_id.diagnosis._diagnoser._fault_kinds import LOST_COMMAND, MISSING
from lumen_id.diagnosis._gaps import SLOWEST
from lumen_id.diagnosis._labels import SEPARATOR, UNDECIDED, UNKNOWN
from lumen_id.diagnosis._monitor._fault_manager import CONFIRM
from lumen_id.diagnosis._monitor._isolation import ABRUPT

Status = Literal["fault", "healthy", "not assessed"]

_OUTSIDE = 0.1  # the share of a run that may lie outside the healthy data, whose own edges are uncertain
_SCATTERED = 0.05  # the share of a run in alarm that is more than glitches, however brief each alarm is
_UNREAD = 0.5  # the share of a run for which a sensor may be unread
_BRIEF = 0.1  # of a run: a longer gap is not that of a slow sensor


def status(diagnosis: xr.Dataset) -> Status:
    """Whether `diagnose` found a ``fault`` in a run, found it ``healthy``, or left it ``not assessed``."""
    diagnosis = by_step(diagnosis)
    findings, alarm = faults_of(diagnosis), plant_alarms(diagnosis)
    longest = np.diff(stretches_of(alarm)).max(initial=0)
    if findings or longest > ABRUPT or (len(alarm) >= CONFIRM and (alarm[-1] or alarm.mean() > _SCATTERED)):
        return "fault"
    return "not assessed" if obstacles(diagnosis) else "healthy"


def by_step(diagnosis: xr.Dataset) -> xr.Dataset:
    """With one row for each of the monitor's steps, which is what the rules here count."""
    _findings(diagnosis)
    if (stride := int(diagnosis.attrs.get("stride", 1))) == 1:
        return diagnosis
    return diagnosis.isel(time=slice(stride - 1, None, stride)).assign_attrs(stride="1")


def share_undecided(diagnosis: xr.Dataset) -> float:
    return float(np.mean(diagnosis["fault"].to_numpy() == UNDECIDED))


def _findings(diagnosis: xr.Dataset) -> list[dict]:
    """The confirmed faults. Anything but a diagnosis is refused."""
    if not isinstance(diagnosis, xr.Dataset) or "findings" not in diagnosis.attrs:
        raise LumenError(
            "This needs the result of diagnose(diagnoser, run). Open a .nc file of it with xarray.open_dataset."
        )
    return json.loads(diagnosis.attrs["findings"])


def faults_of(diagnosis: xr.Dataset) -> list[dict]:
    """The findings, less missing sensors if it is the log as a whole that is mostly unread."""
    findings = _findings(diagnosis)
    return [f for f in findings if f["mode"] != MISSING.mode] if _mostly_unread(diagnosis) else findings


def plant_alarms(diagnosis: xr.Dataset) -> np.ndarray:
    """Where the alarm is about the plant or a sensor, and not only about a lost command or an empty row."""
    fault, mode = (diagnosis[name].values.astype(str) for name in ("fault", "mode"))
    no_sensor = (fault == UNKNOWN) | np.char.startswith(fault, LOST_COMMAND.prefix)
    no_data = (mode == MISSING.mode) & (no_sensor | _mostly_unread(diagnosis))
    return (diagnosis["alarm"].to_numpy() > 0) & ~no_data


def obstacles(diagnosis: xr.Dataset) -> list[str]:
    """A sentence for each reason why the lack of an alarm would not show that the plant is healthy."""
    count, lost = diagnosis.sizes["time"], _lost_commands(diagnosis)
    vouches = json.loads(diagnosis.attrs.get("vouches", "true"))
    reasons = [
        *["The model is too poor, or the limits too wide, to show a plant that fails to respond."]
        * (not vouches),
        *lost,
    ]
    if unjudged := json.loads(diagnosis.attrs.get("unjudged", '""')):
        return [*reasons, unjudged]
    if count < CONFIRM:
        return [
            *reasons,
            f"The run is too short: a fault takes {CONFIRM} steps to confirm, and it has {count}.",
        ]
    if lost:
        return reasons
    if unread := [name for name, share in _unread_shares(diagnosis).items() if share > _UNREAD]:
        return [*reasons, f"For most of the run there is no reading of {', '.join(unread)}."]
    if (undecided := share_undecided(diagnosis)) > _OUTSIDE:
        reasons.append(describe_undecided(undecided, diagnosis))
    elif (outside := share_outside(diagnosis)) > _OUTSIDE:
        first = _first_outside(diagnosis)
        reasons.append(describe_outside(outside, f", first by {first}" if first else ""))
    return reasons


def describe_undecided(share: float, diagnosis: xr.Dataset) -> str:
    causes = [reason for reason in json.loads(diagnosis.attrs["not_capable"]) if reason.startswith(UNDECIDED)]
    why = f": {causes[0].removeprefix(f'{UNDECIDED}: ')}" if causes else ""
    return f"For {share:.0%} of the run the answer is undecided{why}."


def _first_outside(diagnosis: xr.Dataset) -> str:
    return next(iter(json.loads(diagnosis.attrs["not_capable"])), "")


def share_outside(diagnosis: xr.Dataset) -> float:
    """Of the run, or of what follows the capability monitor's lead-in if it began in motion."""
    capable = diagnosis["capable"].to_numpy()
    longest = FORGOTTEN if _first_outside(diagnosis).startswith("response") else LEAD_IN
    lead_in = 0 if capable[:ABRUPT].all() else min(longest, len(capable) // 2)
    whole, later = (1 - float(part.mean()) for part in (capable, capable[lead_in:]))
    return max(whole, later) if later > _OUTSIDE else later


def describe_outside(share: float, cause: str = "") -> str:
    return f"For {share:.0%} of the run the plant was outside what the healthy data covered{cause}."


def _lost_commands(diagnosis: xr.Dataset) -> list[str]:
    texts, codes = np.unique(diagnosis["faults"].to_numpy().astype(str), return_inverse=True)
    listed, time, sentences = [text.split(SEPARATOR) for text in texts.tolist()], diagnosis["time"].values, []
    for name in dict.fromkeys(name for names in listed for name in names):
        if name.startswith(LOST_COMMAND.prefix) and f"p_{name}" not in diagnosis:  # so it is no label
            lost = np.array([name in names for names in listed])[codes]
            what = LOST_COMMAND.words(name.removeprefix(LOST_COMMAND.prefix), np.nan, "")
            sentences.append(
                f"{what} for {lost.mean():.0%} of the run, first at {time[lost.argmax()]:.6g} s, "
                "and nothing was tested meanwhile."
            )
    return sentences


def _mostly_unread(diagnosis: xr.Dataset) -> bool:
    shares = list(_unread_shares(diagnosis).values())
    return sum(shares) > _UNREAD * len(shares)


def _unread_shares(diagnosis: xr.Dataset) -> dict[str, float]:
    """The share of the run for which each sensor was not tested. A slow one counts between its readings."""
    count, shares = diagnosis.sizes["time"], {}
    for name in map(str, diagnosis.data_vars):
        if name.startswith("residual_"):
            gaps = np.diff(stretches_of(~np.isfinite(diagnosis[name].values))).ravel()
            shares[name.removeprefix("residual_")] = gaps[gaps > min(SLOWEST, _BRIEF * count)].sum() / count
    return shares
