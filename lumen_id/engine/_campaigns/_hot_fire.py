"""Make a campaign's run look like a test-stand log: start-up, shutdown and an imperfect recording."""

import numpy as np
import xarray as xr

from lumen_id.control import Episode
from lumen_id.engine._plant._physics import X
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES

# Seconds before and after the main stage. The sequence is our own: DLR's is not published.
START_UP, SHUTDOWN = 12.0, 5.0
_IGNITION = 2.0

# By unit: the samples between readings, and the span of a 12-bit converter.
_RECORDING = {"bar": (1, 250.0), "rpm": (1, 65_000.0), "kg/s": (2, 12.0), "K": (4, 1200.0), "": (1, 8.0)}
_DROP_OUTS_PER_MINUTE, _LONGEST_DROP_OUT = 0.5, 0.6


def sequence(episode: Episode, plan: np.ndarray) -> tuple[int, int]:
    """Make the episode start cold and end shut down. Returns the main stage's first and last sample."""
    time = DT * np.arange(len(plan))
    cut = time[-1] - SHUTDOWN
    first, last = round(START_UP / DT), round(cut / DT)
    column = episode.model.ports.health.names.index
    episode.conditions[:, column("main_valves")] = np.interp(
        time, (_IGNITION, _IGNITION + 1, cut + 0.4, cut + 1.2), (0, 1, 1, 0)
    )
    episode.conditions[:, column("starter")] = np.interp(time - _IGNITION, (-1.8, -1.5, 1, 3), (0, 1, 1, 0))
    ramp = np.interp(time[:first], (START_UP - 3, START_UP), (0, 1))
    plan[:first] = episode.commands + ramp[:, None] * (plan[first] - episode.commands)
    # TOV trails, for a fuel-rich start.
    plan[:first, VALVES.index("tov")] *= np.interp(time[:first] - _IGNITION, (0, 4), (0.3, 1))
    plan[last:] = plan[last]
    plan[time < _IGNITION, :2] = plan[last:, :2] = episode.commands[:2] = 0.0
    valves = len(episode.commands)
    episode.state[len(X) :] = (*episode.commands, *[0.0] * valves, *episode.commands)
    cold = {"n_otp": 0, "n_ftp": 0, "p_cc": 1, "p_rc": 5.5, "m_fcv": 0, "t_wall": 288, "t_jacket": 288}
    for name, place in X._asdict().items():
        episode.state[place] = cold.get(name, 880.0)  # the rest are enthalpies, here of gas at 288 K
    return first, last


def degrade(run: xr.Dataset, rng: np.random.Generator, first: int, last: int) -> xr.Dataset:
    """Quantise the sensors, thin the slow ones and drop some readings. What is not read is NaN."""
    samples = np.arange(run.sizes["time"])
    for name, variable in run.variables.items():
        if variable.attrs.get("role") == "sensor":
            every, span = _RECORDING[variable.attrs["units"]]
            step = (2.0 if str(name).startswith("x_") else max(span, 4 * SIGNALS[str(name)].scale)) / 4096
            values = variable.values
            values[:] = np.where(samples % every, np.nan, np.round(values / step) * step)
            for start in rng.choice(samples, rng.poisson(_DROP_OUTS_PER_MINUTE * len(samples) * DT / 60)):
                values[start : start + round(rng.uniform(0.1, _LONGEST_DROP_OUT) / DT)] = np.nan
    phases = np.array(["start-up", "main", "shutdown"])[np.searchsorted([first, last], samples, "right")]
    return run.assign(phase=("time", phases, {"units": "", "role": "label"}))
