"""The disturbance model of a controller's filter: how a plant in service departs from its logs.

Every offset is a random walk, so that no steady error remains. A walk is given by how far it goes in one pace.
"""

from dataclasses import replace

import numpy as np

from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.estimators import Noise, default_noise

_OFFSET_START, _OFFSET_WALK = 0.12, 0.007  # in the outputs' spreads
# A changed plant still obeys most relations between its sensors, such as a balance of flows. So offsets are
# correlated as the logged outputs are, and a quiet sensor tells of a noisy one. This power of that covariance
# gives its weak directions more room, and these shares of the variance, at first and later, are a sensor's own.
_POWER, _OWN_START, _OWN_WALK = 0.5, 0.03, 0.1
_FACTOR_WALK, _RATE_START, _RATE_WALK = 0.03, 0.002, 0.002  # in a factor's scales, and those per pace
_LASTING = 60  # paces: the model's error is followed no faster than if it lasted this long
_OWN_ERROR = 0.1  # of that error's variance: the share that is independent of the other outputs'
_FIT_STATE, _FIT_START = (
    0.2,
    0.1,
)  # the shares that are kept of the default noise on the state and first offsets
_PER_MOVE = (
    30.0  # the further process noise per squared move of a command, since a wrong gain shows only then
)
_TIMING = 3.0  # squared samples by which a reading may come sooner or later than in the logs


def service_noise(model: Adaptable, pace: int, speed: float, rejection: float, *, adapts: bool) -> Noise:
    """``speed`` multiplies every walk. Without ``adapts``, the factors stay as they are.

    At a ``rejection`` of 1 the fit's slow error is the model's own, which is not worth chasing, and counts mostly
    as noise. At a high one it is a disturbance of the plant, and is followed as fast as it moved in the logs.
    """
    n, ports, fitted, usual = model.order, model.ports, model.noise_model, default_noise(model)
    scale, logged = ports.outputs.array("scale"), model.region.outputs
    shape = own = np.diag(scale**2)
    if len(logged) > len(scale):
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((logged / scale).T)))
        shape = vectors * np.maximum(values, 0) ** _POWER @ vectors.T * np.outer(scale, scale)
    error = (1 - _OWN_ERROR) * fitted.slow_covariance + _OWN_ERROR * np.diag(fitted.slow**2)
    fresh = np.sqrt(2 / np.maximum(-1 / np.log(fitted.decay), _LASTING * pace / rejection))
    process = _FIT_STATE * usual.process
    process[n:, n:] = error * np.outer(fresh, fresh) + _OFFSET_WALK**2 / pace * (shape + _OWN_WALK * own)
    process *= speed**2
    moving = adapts * (np.arange(len(ports.health)) < model.estimated)
    squares = moving * (speed * ports.health.array("scale")) ** 2
    return replace(
        usual,
        sensor=usual.sensor + error / rejection**2,
        sensor_motion=np.full(len(scale), _TIMING),
        process=process,
        stirred=np.tile(_PER_MOVE * process, (len(ports.commands), 1, 1)),
        offset_decay=np.ones(len(scale)),
        offset_start=_OFFSET_START**2 * (shape + _OWN_START * own) + _FIT_START * usual.offset_start,
        health_start=moving * usual.health_start,
        health_walk=_FACTOR_WALK**2 * squares / pace,
        rate_start=_RATE_START**2 * squares / pace**2,
        rate_walk=_RATE_WALK**2 * squares / pace**3,
    )
