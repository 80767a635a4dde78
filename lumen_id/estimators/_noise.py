"""The filter's noise levels."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models import Model

# How far a health factor is expected to be from nominal, and to move per sample, in units of its scale.
_START, _WALK, _RATE_START, _RATE_WALK = 1.5, 2e-3, 1e-3, 6e-5
RATE_DECAY = 1 - 1 / 2000


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Variances per sample, in the plant's units.

    An output's *offset* is the model's slowly varying error. It decays by ``offset_decay`` per sample.

    Attributes:
        sensor: The covariance of the sensors' white noise.
        sensor_relative: Each sensor's further variance per squared reading.
        sensor_motion: The same per squared change of its reading, which covers errors of timing.
        process: The covariance of the noise on the model's state and the offsets, in that order.
        stirred: For each command, a further such covariance per squared move, in units of its scale.
        offset_start: The covariance of the offsets before the first sample.
        health_start, health_walk: Each health factor's variance at first, and its growth.
        rate_start, rate_walk: The same for the change of each factor per sample.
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

    def pack(self, prefix: str) -> dict[str, np.ndarray]:
        return {prefix + field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], prefix: str) -> Self:
        return cls(**{field.name: arrays[prefix + field.name] for field in fields(cls)})

    def check(self, model: Model) -> None:
        """Refuse levels that were made for another model."""
        ports = model.ports
        m, block = len(ports.outputs), model.order + len(ports.outputs)
        shapes = [(m, m), (m,), (m,), (block, block), (len(ports.commands), block, block), (m,), (m, m)]
        for (name, array), shape in zip(
            self.pack("").items(), shapes + 4 * [(len(ports.health),)], strict=True
        ):
            if array.shape != shape or not np.isfinite(array).all():
                raise LumenError(
                    f"The noise level '{name}' must be finite and of shape {shape} for this model and these "
                    f"factors, but has shape {array.shape}. Start from Filter(model, ...).noise."
                )


def default_noise(model: Model, *, ageing: float = 1.0, offset_drift: float = 0.0) -> Noise:
    """The noise levels that follow from a model's fit.

    Args:
        ageing: Scales how fast health is expected to change. At 1, a factor may cross its training range in
            about a thousand samples.
        offset_drift: If positive, offsets do not decay, and wander by this share of their output's scale per
            sample. A controller needs that to remove steady errors when health is not tracked.
    """
    outputs, n = model.ports.outputs, model.order
    scale, times = outputs.array("scale"), outputs.array("error_time")
    white, error = (np.maximum(outputs.array(field), 1e-4 * scale) for field in ("noise", "error"))
    slow = model.extras.get("error_covariance", np.diag(error**2))
    slow = 0.9 * slow + 0.1 * np.diag(np.maximum(np.diag(slow), error**2))
    decay = np.exp(-model.ports.dt / np.maximum(times, 2 * model.ports.dt))
    fresh = np.sqrt(1 - decay**2)
    process = np.zeros((n + len(outputs),) * 2)
    process[:n, :n] = np.diag((0.05 * np.median(error / scale) * model.state_scale) ** 2)
    process[n:, n:] = slow * np.outer(fresh, fresh) + np.diag((offset_drift * scale) ** 2)
    health = model.ports.health.array("scale")
    ageing_factors = np.array([not channel.name.startswith("gain_") for channel in model.ports.health])
    return Noise(
        sensor=np.diag(white**2),
        sensor_relative=np.zeros(len(outputs)),
        sensor_motion=np.full(len(outputs), 0.02),
        process=process,
        stirred=np.zeros((len(model.ports.commands), *process.shape)),
        offset_decay=np.ones(len(outputs)) if offset_drift else decay,
        offset_start=slow,
        health_start=(_START * health) ** 2,
        health_walk=(ageing * _WALK * health) ** 2,
        rate_start=(ageing * _RATE_START * health * ageing_factors) ** 2,
        rate_walk=(ageing * _RATE_WALK * health * ageing_factors) ** 2,
    )
