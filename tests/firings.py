"""Generated firings of a pressure-fed motor, and batches of a process, with scatter between them."""

import numpy as np
from scipy.signal import lfilter

from lumen_id.datasets import make_run

UNITS = {"p_cc": "bar", "p_feed": "bar", "m_ox": "kg/s", "thrust": "N", "t_wall": "K"}


def lag(values, seconds, dt):
    pole = np.exp(-dt / seconds)
    return lfilter([0, 1 - pole], [1, -pole], values)


def firing(seed, *, wait=2.0, hold=8.0, rate=50, late=0.0, burn=1.0, flow=1.0, throttle=False, commands=True):
    """The valve opens after ``wait`` seconds, the flame comes 0.3 s later, and the chamber holds 20 bar.

    With ``throttle``, a ramp of 2 s leads to a second hold at 60 %.
    """
    random, dt = np.random.default_rng(seed), 1 / rate
    cut = wait + hold + 6 * throttle
    time = dt * np.arange(round((cut + 3) * rate))
    level = np.interp(time, [wait + hold, wait + hold + 2], [1, 0.6 if throttle else 1])
    valve = flow * level * ((time >= wait - dt / 2) & (time < cut - dt / 2))
    feed, efficiency = random.normal(1, [0.015, 0.005])
    m_ox = 0.5 * feed * lag(valve, 0.08 * random.normal(1, 0.03), dt)
    lit = np.clip((time - wait - 0.3 - late - random.normal(0, 0.015)) / dt, 0, 1)
    p_cc = 1 + lag(38 * m_ox * (0.05 + 0.95 * lit * burn * efficiency), 0.1, dt)
    clean = {"p_cc": p_cc, "p_feed": p_cc + 30 * m_ox**2, "m_ox": m_ox, "thrust": 50 * (p_cc - 1)}
    clean["t_wall"] = random.normal(290, 1) + lag(20 * (p_cc - 1), 25, dt)
    noise = {"p_cc": 0.05, "p_feed": 0.05, "m_ox": 0.002, "thrust": 4, "t_wall": 0.2}
    channels = {name: values + random.normal(0, noise[name], len(time)) for name, values in clean.items()}
    return make_run(
        time, ({"u_ox": valve} if commands else {}) | channels, name=f"firing_{seed}", units=UNITS
    )


def changed(run, channel, start, end, change):
    """The run with ``change(values, time)`` in place of a channel's values between two times."""
    run, time = run.copy(deep=True), run["time"].values
    there = (time >= start - 1e-9) & (time < end - 1e-9)
    run[channel].values[there] = change(run[channel].values[there], time[there])
    return run


def batch(seed, *, offset=None, size=0.0, label=None):
    """About 100 s of eight readings without a command. Batches come from three lots, and run at their own pace.

    ``offset`` numbers a reading that is ``size`` of its noise too high.
    """
    plant, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    shapes, lots, wear = plant.normal(0, 6, (8, 5)), plant.normal(0, 3, (3, 8)), plant.normal(0, 1, 8)
    progress = np.linspace(0, 1, random.integers(95, 112))
    course = np.array([np.interp(progress, [0, 0.1, 0.45, 0.55, 1], shape) for shape in shapes]).T
    level = lots[seed % 3] + wear * random.uniform(-1, 1) + random.normal(0, 0.1, 8)
    values = course + level + np.c_[random.normal(size=(len(course), 7)), random.standard_t(3, len(course))]
    values[:, 0] = np.round(values[:, 0])
    if offset is not None:
        values[:, offset] += size
    channels = {f"x{j}": column + 100 for j, column in enumerate(values.T)}
    channels |= {"fault": np.full(len(course), label)} if label else {}
    return make_run(np.arange(len(course)), channels, name=f"batch_{seed}")
