"""The verdict on a fit: good, poor, or the data cannot say."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from lumen_id.fitting._checks._excitation import collinearity
from lumen_id.fitting._data._training import TEST, Training
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._score import mean_squares
from lumen_id.models import Model
from lumen_id.models.internal import static_gains

GOOD, POOR, UNDECIDED = "good", "poor", "undecided"
# Errors are shares of an output's standard deviation.
_UNEXPLAINED = 0.9  # an error from which the model explains next to nothing
_LARGE = 0.5  # an error beyond the sensor's noise from which it is poor
_DISTURBED = 0.2  # likewise, from which it is not good
_UNSURE = 0.02  # an error beyond the sensor's noise from which it matters whether that is the model's own
_SURPRISE = 2.0  # the ratio of errors on the test and on the folds from which neither is to be trusted
_MOVED = 0.1  # of an input's standard deviation: a smaller range tests no response
_VAGUE, _MATERIAL = (
    0.5,
    0.1,
)  # the half width of an undetermined gain: as a share of it, and in standard deviations
_COLLINEAR = 0.995  # of an input's variance, explained by the others
_BATCHES, _LEVEL = 6, 0.95  # of the test errors, for their interval


@dataclass(frozen=True)
class Evidence:
    """What a fit's verdict rests on. Errors are standardised.

    Attributes:
        tested: The errors on the test samples, of the winner of a race that never saw them.
        baseline: The mean squares of least-squares ARX there.
        trained: Those of the final model on all the data, and ``diverged`` marks where it leaves all bounds.
        sufficient: Whether its noise model explains its errors as well as any other candidate could.
    """

    final: Candidate
    sample: Training
    tested: np.ndarray
    baseline: np.ndarray
    trained: np.ndarray
    diverged: np.ndarray
    sufficient: bool

    @property
    def held_out(self) -> np.ndarray:
        """Each output's RMS error on the test samples, or NaN if they have none of it."""
        return np.where((~np.isnan(self.tested)).any(axis=0), np.sqrt(mean_squares(self.tested)), np.nan)

    @property
    def folds(self) -> np.ndarray:
        """The same on the folds that chose the final model, where those have a free run."""
        known, unstable = self.final.validation, self.final.estimate.structure.unstable
        return self.held_out if known is None or unstable else known.score.free_run

    def interval(self) -> np.ndarray:
        """The low and the high end for `held_out`, by batch means."""
        batches = np.array([mean_squares(batch) for batch in np.array_split(self.tested, _BATCHES)])
        relative = batches.std(axis=0, ddof=1) / (batches.mean(axis=0) + 1e-30) / np.sqrt(_BATCHES)
        return self.held_out * np.exp(
            np.outer([-0.5, 0.5], stdtrit(_BATCHES - 1, 0.5 + _LEVEL / 2) * relative)
        )


def _standard_gains(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The size of each static gain and the half width of its interval, in standard deviations of both signals."""
    scale = model.ports.inputs.array("scale") / model.ports.outputs.array("scale")[:, None]
    gains = static_gains(model)
    return np.abs(gains.value) * scale, gains.half_width * scale


def _problems(model: Model, evidence: Evidence, special: bool, disturbed: np.ndarray) -> list[str]:
    """Reasons not to use the model, gravest first. A ``special`` one integrates or is unstable by design.

    The errors of a ``disturbed`` output are no fault of the model.
    """
    final, outputs, problems = evidence.final, model.ports.outputs, []
    white, held_out = outputs.array("noise") / outputs.array("scale"), evidence.held_out
    folds = evidence.folds
    for j, name in enumerate(outputs.names):
        trained, agreed = np.sqrt(evidence.trained[j]), np.fmin(held_out[j], folds[j])
        if evidence.diverged[j]:
            problems.append(f"The model diverges on its own training log, in '{name}'. Try another family.")
        elif disturbed[j]:
            continue
        elif np.fmax(trained, held_out[j]) > _UNEXPLAINED:
            where = "its training log" if trained > _UNEXPLAINED else "held-out data"
            problems.append(f"The inputs explain little of '{name}' on {where}. Is an input missing?")
        elif agreed**2 - white[j] ** 2 > _LARGE**2:
            problems.append(
                f"On held-out data '{name}' is off by {agreed:.0%} of its spread. Is an input missing?"
            )
    if not special and (inputs := final.unsettled) is not None:
        problems.append(
            f"The model has no stable equilibrium at {model.ports.describe(inputs)}. Record for longer there, "
            "so that the plant settles."
        )
    return problems


def _doubt(model: Model, evidence: Evidence, gains: list[list[str]]) -> str:
    """Why the data cannot say that a model without problems is good, or ""."""
    outputs, held_out, known = model.ports.outputs, evidence.held_out, evidence.final.validation
    if np.isnan(held_out).any():
        return f"No reading of '{outputs[np.isnan(held_out).argmax()].name}' could be held out. Record for longer."
    tested = np.concatenate([s.inputs[s.fold == TEST] for s in evidence.sample.segments])
    if np.ptp(tested, axis=0).max() < _MOVED:
        return "The inputs do not move in the held-out data, so these test no response. Record more moves."
    white = (outputs.array("noise") / outputs.array("scale")) ** 2
    folds = evidence.folds
    if (surprise := (held_out > _SURPRISE * folds) & (held_out**2 - white > _UNSURE**2)).any():
        j = surprise.argmax()
        return (
            f"'{outputs[j].name}' is off by {folds[j]:.1%} of its spread on some held-out data, and by "
            f"{held_out[j]:.1%} on others. Record more under all conditions."
        )
    if (slow := np.sqrt(np.maximum(np.fmax(folds, held_out) ** 2 - white, 0))).max() > _DISTURBED:
        return (
            f"'{outputs[slow.argmax()].name}' drifts from the model by {slow.max():.0%} of its spread. That may be "
            "a disturbance that is not logged, or the model's own error."
        )
    # The errors of a model that does not settle go on growing beyond the held-out blocks.
    blocks = sum(np.sum(np.diff(np.r_[0, s.fold == TEST]) > 0) for s in evidence.sample.segments)
    drift = slow * evidence.sample.typical_length * blocks / len(tested)
    if evidence.final.lingers and not evidence.final.estimate.structure.unstable and drift.max() > _UNSURE:
        return (
            f"'{outputs[drift.argmax()].name}' does not settle, so its error may grow to {drift.max():.0%} of its "
            "spread over a whole run. Predict over shorter stretches, or validate on another run."
        )
    if gains:
        return (
            f"The static gain from '{gains[0][1]}' to '{gains[0][0]}' is not determined. Record longer steps."
        )
    if known is not None and (own := np.sqrt(np.maximum(known.excess, 0))).max() > _UNSURE:
        return (
            f"'{outputs[own.argmax()].name}' moves by {own.max():.1%} of its spread with the data that the model "
            "is fitted to. Record more, to pin it down."
        )
    return ""


def verdict(model: Model, evidence: Evidence) -> dict[str, Any]:
    """The entries of a model's summary that judge it."""
    structure, outputs = evidence.final.estimate.structure, model.ports.outputs
    special = structure.unstable or structure.integrates
    size, width = _standard_gains(model)
    vague = (width > np.maximum(_VAGUE * size, _MATERIAL)) | (evidence.final.lingers & ~(size < _MATERIAL))
    vague |= (
        collinearity(evidence.sample)[0] > _COLLINEAR
    )  # A model may part such inputs by chance, and seem sure.
    gains = [[outputs[j].name, model.ports.inputs[i].name] for j, i in np.argwhere(vague & (not special))]
    disturbed = evidence.sufficient & ((size > _MATERIAL) & (width < _VAGUE * size)).any(axis=1)
    problems, scale = _problems(model, evidence, special, disturbed), outputs.array("scale")
    doubt = "" if problems else _doubt(model, evidence, gains)
    worst = int(np.nan_to_num(evidence.held_out).argmax())
    fine = f"The largest held-out error is {evidence.held_out[worst]:.1%} of the spread, in '{outputs[worst].name}'."

    def by_output(values: np.ndarray) -> dict[str, Any]:
        return dict(zip(outputs.names, (values * scale).T.tolist(), strict=True))

    return {
        "verdict": POOR if problems else UNDECIDED if doubt else GOOD,
        "reason": next(iter(problems), doubt or fine),
        "problems": problems,
        "held_out": by_output(evidence.held_out),
        "held_out_interval": by_output(evidence.interval()),
        "arx": by_output(np.sqrt(evidence.baseline)),
        "undetermined_gains": gains,
        "integrating": structure.integrates,
        "unstable": structure.unstable,
    }
