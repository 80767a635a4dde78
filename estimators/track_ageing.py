"""Track a pump that ages and then suddenly loses efficiency. Writes health.html."""

import json

import numpy as np
import xarray as xr

import lumen_id
from lumen_id.datasets import make_run
from lumen_id.reports import health_report


def pump(seed: int, efficiency: np.ndarray) -> xr.Dataset:
    """A simulator that logs its efficiency."""
    rng = np.random.default_rng(seed)
    demand = np.repeat(rng.uniform(0.4, 0.8, len(efficiency) // 20), 20)
    speed = np.full(len(demand), 100 * demand[0] * efficiency[0])
    for k in range(1, len(demand)):
        speed[k] = speed[k - 1] + 0.2 * (100 * demand[k - 1] * efficiency[k - 1] - speed[k - 1])
    noise = rng.normal(0, 0.3, (2, len(speed)))
    sensors = {"speed": speed + noise[0], "head": speed**2 / 100 + noise[1]}
    channels = {"u_drive": demand, **sensors, "efficiency": efficiency}
    return make_run(0.05 * np.arange(len(speed)), channels, name=f"run_{seed}")


varied = np.random.default_rng(0).uniform(0.8, 1.05, (6, 10))
logs = [pump(seed, np.repeat(levels, 60)) for seed, levels in enumerate(varied)]
model = lumen_id.fit(
    logs, inputs=["u_drive"], outputs=["speed", "head"], health=["efficiency"], effort="quick"
)

truth = np.linspace(1, 0.95, 800) - 0.1 * (np.arange(800) >= 500)
firing = pump(9, truth).drop_vars("efficiency")
for smooth in (False, True):
    health = lumen_id.track(model, firing, smooth=smooth)
    error = 100 * np.sqrt(np.mean((health["efficiency"].to_numpy() - truth) ** 2))
    print(f"{'Smoothed' if smooth else 'Causal'}: RMS error {error:.2f} points")
for jump in json.loads(health.attrs["jumps"]):
    print(f"{jump['factors'][0]} changed by {jump['sizes'][0]:+.3f} at {jump['onset']:g} s")
health_report(health, "health.html")
