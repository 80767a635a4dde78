"""What a model does after a step on each input."""

import numpy as np
import xarray as xr

from lumen_id.models import Model
from lumen_id.models.internal import linearised, spectral_radius

_STEP = 0.5  # of an input's standard deviation
_TIME_CONSTANTS, _LONGEST, _TAIL = 6, 5000, 10  # that are simulated: up to these samples, and a few more
_SETTLED, _SHOWN = 0.02, 1.3  # the band of the settling time, and how many such times are shown


def step_responses(model: Model) -> xr.Dataset:
    """Responses to a step up and a step down on each input, from rest at the nominal inputs.

    Returns:
        ``response``, the change of each output per unit of input, so that a linear model's two directions
        coincide; ``step``, the size used (half the input's standard deviation in training); and
        ``static_gain``, the settled slope, which is NaN if the model does not settle.
    """
    ports, state = model.ports, model.rest_state()
    nominal, steps = ports.inputs.array("nominal"), _STEP * ports.inputs.array("scale")
    linear = linearised(model.kernel, state[: model.order], nominal)
    gain = linear.static_gain() if model.settles() else np.full(linear.d.shape, np.nan)
    settling = min(_LONGEST, _TIME_CONSTANTS / max(1 - spectral_radius(linear.a), 1e-9))
    held = np.tile(nominal, (int(settling + 2 * ports.delays.max() + _TAIL), 1))
    rest, moves = model.simulate(held, state), [(move, -move) for move in np.diag(steps)]
    response = np.array([[(model.simulate(held + m, state) - rest) / m.sum() for m in two] for two in moves])
    # A slow mode that hardly shows in the outputs would squeeze the rest into a corner of the plot.
    band = _SETTLED * np.abs(response).max(axis=(1, 2), keepdims=True)
    moving = np.flatnonzero((np.abs(response - response[:, :, -1:]) > band).any(axis=(0, 1, 3)))
    time = ports.dt * np.arange(min(len(held), int(_SHOWN * moving.max(initial=0)) + _TAIL))
    axes = {"input": ports.inputs.names, "direction": ["up", "down"], "time": time}
    axes["output"] = ports.outputs.names
    curves = {"response": (tuple(axes), response[:, :, : len(time)])}
    return xr.Dataset(curves | {"step": ("input", steps), "static_gain": (("output", "input"), gain)}, axes)
