"""The filter's noise levels."""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.estimators._filter._generic import GenericFactors, position_sensors
from lumen_id.models import Model
from lumen_id.models.internal import as_model, prototypes

# How far a health factor is expected to be from nominal, and to move per sample, in units of its scale.
_START, _WALK, RATE_START, _RATE_WALK = 1.5, 1e-3, 1e-3, 2.5e-5
RATE_DECAY = 1 - 1 / 5000  # per sample: a trend is not assumed to last for ever
# On new runs a model's error lasts longer than in the fit, and it grows when commands move.
_LASTING, _PER_MOVE = 10.0, 20.0
_SHRINKAGE = 0.1  # of the fitted error covariance towards its diagonal
_STATE_ERROR = 0.05  # the state's noise per sample over the outputs' typical slow error, both in scales
# Generic factors stand in for causes that they only resemble, so they must move faster, with the operating point.
_FASTER_EFFECTIVENESS, _FASTER_GAIN = 4, 10
_NEAR = 0.3  # the share of the error's variance that arises close to the training data
# The variance of a reading per squared move. A valve's travel is limited in ways that a model barely learns.
_MOTION, VALVE_MOTION = 0.02, 0.3
_LARGEST_OPTION = 1e3  # at this `ageing`, a factor crosses its range in one sample


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Variances per sample, in the plant's units.

    An output's *offset* is the model's slowly varying error. It decays by ``offset_decay`` per sample.

    Attributes:
        sensor: The covariance of the sensors' white noise.
        sensor_relative: Each sensor's further variance per squared reading.
        sensor_motion: The same per squared change of its reading, which covers errors of timing.
        process: The covariance of the noise on the model's state and the offsets, in that order.
        stirred: The input-dependent process noise: for each command, a further such covariance per squared
            move, in units of its scale.
        offset_start: The covariance of the offsets before the first sample.
        health_start, health_walk: Each health factor's variance at first, and its growth.
        rate_start, rate_walk: The same for the change of each factor per sample.
        familiar: The training region: outputs that the model was fitted on, as `prototypes` gives them.
            Far from all of these the process noise grows. There may be none.
    """

    sensor: np.ndarray
    sensor_relative: np.ndarray
    sensor_motion: np.ndarray
    process: np.ndarray
    stirred: np.ndarray
    offset_decay: np.ndarray
    offset_start: np.ndarray
    health_start: np.ndarray
    health_walk: np.ndarray
    rate_start: np.ndarray
    rate_walk: np.ndarray
    familiar: np.ndarray

    def pack(self, prefix: str) -> dict[str, np.ndarray]:
        return {prefix + field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], prefix: str) -> Self:
        return cls(**{field.name: arrays[prefix + field.name] for field in fields(cls)})

    def paced(self, samples: int) -> Self:
        """With health that changes over so many samples as it did in one."""
        walk, start, rate_walk = (
            self.health_walk / samples,
            self.rate_start / samples**2,
            self.rate_walk / samples**3,
        )
        return replace(self, health_walk=walk, rate_start=start, rate_walk=rate_walk)

    def check(self, model: Model) -> None:
        """Refuse levels that were made for another model."""
        ports = model.ports
        m, block = len(ports.outputs), model.order + len(ports.outputs)
        shapes = [(m, m), (m,), (m,), (block, block), (len(ports.commands), block, block), (m,), (m, m)]
        shapes += [*4 * [(len(ports.health),)], (m, *self.familiar.shape[-1:])]
        for (name, array), shape in zip(self.pack("").items(), shapes, strict=True):
            if not np.isfinite(array).all():
                raise LumenError(f"The noise level '{name}' is not finite. Give it finite variances.")
            if array.shape != shape:
                raise LumenError(
                    f"The noise level '{name}' must be of shape {shape} for this model and these "
                    f"factors, but has shape {array.shape}. Start from Filter(model, ...).noise."
                )


def default_noise(model: Model | PathLike, *, ageing: float = 1.0, offset_drift: float = 0.0) -> Noise:
    """The noise levels that follow from a model's fit.

    Args:
        ageing: Scales how fast health is expected to change. At 1, a factor may cross its training range in
            about a thousand samples.
        offset_drift: If positive, offsets do not decay, and wander by this share of their output's scale per
            sample. A controller needs that to remove steady errors when health is not tracked.
    """
    model = as_model(model)
    for option, value in (("ageing", ageing), ("offset_drift", offset_drift)):
        if not (isinstance(value, Real) and 0 <= float(value) <= _LARGEST_OPTION):
            raise LumenError(f"'{option}' must be a number from 0 to {_LARGEST_OPTION:g}, not {value!r:.60}.")
    outputs, n = model.ports.outputs, model.order
    scale, fitted = outputs.array("scale"), model.noise_model
    white, error, decay, slow = fitted.white, fitted.slow, fitted.decay, fitted.slow_covariance
    slow = (1 - _SHRINKAGE) * slow + _SHRINKAGE * np.diag(np.maximum(np.diag(slow), error**2))
    region = prototypes(model.region.outputs, scale)
    share = _NEAR if region.size else 1.0
    fresh = np.sqrt(1 - decay**2)  # each offset is a first-order Gauss-Markov process
    process = np.zeros((n + len(outputs),) * 2)
    process[:n, :n] = np.diag((_STATE_ERROR * np.median(error / scale) * model.state_scale) ** 2)
    process[n:, n:] = slow * np.outer(fresh, fresh)
    process *= share
    per_move = np.tile(_PER_MOVE * process, (len(model.ports.commands), 1, 1))
    process[n:, n:] += np.diag((offset_drift * scale) ** 2)
    health = model.ports.health.array("scale")
    walking, trending = np.full((2, len(health)), float(ageing))
    if isinstance(model, GenericFactors) and model.gains:
        gains = np.arange(len(health)) >= len(model.ports.commands)
        walking *= np.where(gains, _FASTER_GAIN, _FASTER_EFFECTIVENESS)
        trending *= np.where(gains, 0, _FASTER_EFFECTIVENESS)
    positions = np.isin(outputs.names, list(position_sensors(model.ports).values()))
    return Noise(
        sensor=np.diag(white**2),
        sensor_relative=np.zeros(len(outputs)),
        sensor_motion=np.where(positions, VALVE_MOTION, _MOTION),
        process=process,
        stirred=per_move,
        offset_decay=np.ones(len(outputs)) if offset_drift else decay ** (1 / _LASTING),
        offset_start=_LASTING * share * slow,
        health_start=(_START * health) ** 2,
        health_walk=(walking * _WALK * health) ** 2,
        rate_start=(trending * RATE_START * health) ** 2,
        rate_walk=(trending * _RATE_WALK * health) ** 2,
        familiar=region,
    )
