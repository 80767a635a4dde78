"""What a model does after a step on each input."""

import numpy as np
import xarray as xr

from lumen_id.models import Model
from lumen_id.models.internal import differentiate

_STEP = 0.5
_LONGEST = 5000


def step_responses(model: Model) -> xr.Dataset:
    """Responses to a step up and a step down on each input, from rest at the nominal inputs.

    Returns:
        ``response``, the change of each output per unit of input, so that a linear model's two directions
        coincide; ``step``, the size used (half the input's standard deviation in training); and
        ``static_gain``, the settled slope, which is NaN if the model does not settle.
    """
    ports, state = model.ports, model.rest_state()
    nominal, steps = ports.inputs.array("nominal"), _STEP * ports.inputs.array("scale")
    n = model.order
    jacobian = differentiate(model.kernel, np.r_[state[:n], nominal][None])[1][0]
    a, b, c, d = jacobian[:n, :n], jacobian[:n, n:], jacobian[n:, :n], jacobian[n:, n:]
    radius = np.abs(np.linalg.eigvals(a)).max(initial=0.0)
    gain = c @ np.linalg.solve(np.eye(n) - a, b) + d if model.settles() else np.full(d.shape, np.nan)

    length = int(min(_LONGEST, 6 / max(1 - radius, 1e-9)) + 2 * ports.delays.max() + 10)
    held = np.tile(nominal, (length, 1))
    baseline = model.simulate(held, state)
    response = np.array(
        [
            [(model.simulate(held + sign * move, state) - baseline) / (sign * move.sum()) for sign in (1, -1)]
            for move in np.diag(steps)
        ]
    )
    # A slow mode that hardly shows in the outputs would squeeze the rest into a corner of the plot.
    moving = np.abs(response - response[:, :, -1:]) > 0.02 * np.abs(response).max(axis=(1, 2), keepdims=True)
    shown = min(length, int(1.3 * np.flatnonzero(moving.any(axis=(0, 1, 3))).max(initial=0)) + 10)
    return xr.Dataset(
        {
            "response": (("input", "direction", "time", "output"), response[:, :, :shown]),
            "step": (("input",), steps),
            "static_gain": (("output", "input"), gain),
        },
        {
            "input": ports.inputs.names,
            "direction": ["up", "down"],
            "time": ports.dt * np.arange(shown),
            "output": ports.outputs.names,
        },
    )
