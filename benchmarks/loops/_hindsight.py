"""The least integral error that we can find for an episode, given the true plant and its future."""

import numpy as np
import xarray as xr
from scipy.optimize import minimize

from lumen_id.control import TrackingEnv
from lumen_id.datasets import channel_matrix
from lumen_id.models.internal import rollout

_KNOTS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 31, 35, 42, 60, 100)  # samples
_ROUNDINGS = (1e-2, 1e-3)  # relative errors below which the absolute value is smoothed, in turn
_ITERATIONS = 100


def best_run(env: TrackingEnv, seed: int, guess: xr.Dataset) -> xr.Dataset:
    """A local optimum, by SQP from the commands of ``guess``. Limits and travel cost nothing."""
    env.reset(seed=seed)
    episode, task, samples = env.episode, env.task, len(env.episode.references)
    rows, delay = task.tracked_among(env.sensors.names), episode.model.ports.commands.delays.max()
    basis = np.column_stack([np.interp(range(samples), _KNOTS, unit) for unit in np.eye(len(_KNOTS))])
    inputs, outputs = (
        np.hstack([np.tile(episode.commands, (samples, 1)), episode.conditions]),
        episode.gain.copy(),
    )

    def cost(plan: np.ndarray, rounding: float) -> float:
        inputs[delay:, : len(task.commands)] = basis[:-delay] @ plan.reshape(len(_KNOTS), -1)
        rollout(episode.model.kernel, episode.state.copy(), inputs, outputs)
        return np.hypot(outputs[:, rows] / episode.references - 1, rounding).sum()

    plan = (
        np.linalg.lstsq(basis, channel_matrix(guess, task.command_names))[0].clip(task.low, task.high).ravel()
    )
    bounds = list(zip(task.low, task.high, strict=True)) * len(_KNOTS)
    for rounding in _ROUNDINGS:
        options = {"maxiter": _ITERATIONS, "eps": 1e-4, "ftol": 1e-5}
        plan = minimize(cost, plan, (rounding,), "SLSQP", bounds=bounds, options=options).x
    for commands in basis[:-1] @ plan.reshape(len(_KNOTS), -1):
        env.step(commands)
    return env.to_run()
