"""Merge two loggers through the channel map in stand.toml: tags become names, volts become bar."""

from pathlib import Path

import numpy as np
import pandas as pd

import lumen_id

fast, slow = np.arange(10_000) / 1000, np.arange(100) / 10
load = 1 + 0.2 * (1 - np.exp(-np.maximum(fast - 5, 0) / 0.3))
sensors = {"PT-101": 6.1 * load, "FT-201 [g/s]": 4200 * load**1.2, "FT-301 [lb/s]": 2.7 * load}
pd.DataFrame({"tick": np.arange(10_000) * 1000, **sensors}).to_csv("daq_7.csv", index=False)
valves = {"time": slow + 100, "TOV command [%]": np.where(slow < 5, 30, 36)}
pd.DataFrame(valves).to_csv("plc_7.csv", index=False)

(run,) = lumen_id.read(["daq_7.csv", "plc_7.csv"], channel_map=Path(__file__).with_name("stand.toml"))
print(run.sel(time=slice(4.9, 5.3)).to_dataframe().round(3))
print(*run.attrs["processing"], sep="\n")
