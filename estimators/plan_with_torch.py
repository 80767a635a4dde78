"""Fit a model of a swinging load, then shape a move by gradient descent through its torch module."""

import numpy as np
import torch

import lumen_id
from lumen_id.datasets import make_run
from lumen_id.models import export, to_torch

DT = 0.1


def swing(forces: np.ndarray) -> np.ndarray:
    """The position of a lightly damped mass on a stiffening spring."""
    position, speed, positions = 0.0, 0.0, []
    for force in forces:
        positions.append(position)
        speed += DT * (4 * force - 4 * position - 0.5 * position**3 - 0.6 * speed)
        position += DT * speed
    return np.array(positions)


random = np.random.default_rng(0)
forces = np.repeat(np.r_[0, random.uniform(-1, 1, 150)], 12)
readings = swing(forces) + random.normal(0, 0.005, len(forces))
log = make_run(DT * np.arange(len(forces)), {"force": forces, "position": readings})
model = lumen_id.fit(log, inputs=["force"], outputs=["position"], effort="quick")

# Two moves are planned at once, one per batch entry: arrive within two seconds, and stay.
module, goals = to_torch(model), torch.tensor([0.4, 0.8]).reshape(2, 1, 1)
start = torch.tensor(model.rest_state([0.0])).repeat(2, 1)
plans = goals.double().repeat(1, 50, 1).requires_grad_()
optimiser = torch.optim.LBFGS([plans], max_iter=30, line_search_fn="strong_wolfe")


def cost() -> torch.Tensor:
    optimiser.zero_grad()
    miss = module.simulate(start, plans)[:, 20:] - goals
    total = miss.square().sum() + 0.1 * plans.diff(dim=1).square().sum()
    total.backward()
    return total


optimiser.step(cost)
for goal, plan in zip(goals.ravel().tolist(), plans.detach().numpy()[..., 0], strict=True):
    plain, shaped = (np.abs(swing(move)[20:] - goal).max() for move in (np.full(50, goal), plan))
    print(f"Moving to {goal:.1f}: a plain step misses by up to {plain:.3f}, the shaped move by {shaped:.3f}.")
    assert shaped < plain / 4

export(model, "load.pt2", to="torch")
