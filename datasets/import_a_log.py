"""Take a first look at an untidy hot-fire log, cut it to the burn, and store it."""

import logging

import numpy as np
import pandas as pd

import lumen_id
from lumen_id.datasets import summarize

logging.basicConfig(level=logging.INFO, format="%(message)s")

# Five minutes at 100 Hz with a 12 s burn: a jittery wall clock, a dead thermocouple, decimal commas.
random = np.random.default_rng(0)
seconds = np.arange(30_000) / 100
pressure = np.interp(seconds, [200, 200.4, 212, 212.4], [1, 42, 39, 1]) + random.normal(0, 0.1, len(seconds))
stamps = pd.Timestamp("2025-06-14 14:03") + pd.to_timedelta(
    seconds + random.uniform(0, 0.002, len(seconds)), "s"
)
columns = {"Zeit": stamps.strftime("%d.%m.%Y %H:%M:%S,%f"), "p_cc (Bar)": pressure, "t_wall (°C)": -273.15}
pd.DataFrame(columns).round(3).to_csv("hot_fire.csv", sep=";", decimal=",", index=False, encoding="cp1252")

(recorded,) = summarize("hot_fire.csv").runs
print(recorded.headline())
for name, channel in recorded.channels.items():
    print(f"{name} [{channel.unit}]: {channel.min:g} to {channel.max:g}", *channel.problems)

runs = lumen_id.read("hot_fire.csv", rate=20, burn=True)
runs.save("hot_fire.nc")
print(lumen_id.read("hot_fire.nc")[0])
