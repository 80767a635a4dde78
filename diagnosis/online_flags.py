"""Flag a stuck valve and then a faulty sensor, having seen only healthy runs. Writes firing.html."""

import numpy as np
import xarray as xr

import lumen_id
from lumen_id.datasets import channel_matrix, make_run
from lumen_id.diagnosis import Monitor, diagnose, fit_diagnoser, verdict
from lumen_id.reports import diagnosis_report

SENSORS = ["x_feed", "flow", "pressure"]


def feed_line(seed: int, stuck_from: int | None = None) -> xr.Dataset:
    rng = np.random.default_rng(seed)
    command = np.repeat(rng.uniform(0.3, 0.7, 30), 20)
    position, flow = np.full(600, command[0]), np.full(600, 10 * command[0])
    for k in range(1, 600):
        moving = stuck_from is None or k < stuck_from
        position[k] = position[k - 1] + 0.5 * moving * (command[k - 1] - position[k - 1])
        flow[k] = flow[k - 1] + 0.2 * (10 * position[k - 1] - flow[k - 1])
    readings = np.array([position, flow, 20 + 4 * flow]) * rng.normal(1, 0.004, (3, 600))
    channels = {"u_feed": command, **dict(zip(SENSORS, readings, strict=True))}
    return make_run(0.05 * np.arange(600), channels, name=f"run_{seed}")


model = lumen_id.fit(
    [feed_line(seed) for seed in range(3)], inputs=["u_feed"], outputs=SENSORS, family="linear"
)
diagnoser = fit_diagnoser([feed_line(seed) for seed in range(3, 9)], model=model)

firing = feed_line(20, stuck_from=200)
firing["pressure"][400:] *= 1.08
monitor, known = Monitor(diagnoser), ()
for k, (command, *readings) in enumerate(channel_matrix(firing, ["u_feed", *SENSORS])):
    context = monitor.step([command], readings)
    if context.faults != known:
        known = context.faults
        print(f"{0.05 * k:5.2f} s: {', '.join(known) or 'healthy'}; usable sensors {context.usable_sensors}")

result = diagnose(diagnoser, firing)
print(verdict(result))
diagnosis_report(diagnoser, result, "firing.html")
