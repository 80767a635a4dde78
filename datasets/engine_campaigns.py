"""Make test campaigns on the built-in engine, store them, and look at what they hold."""

from collections import Counter

import lumen_id
from lumen_id.control import Fault
from lumen_id.engine import Campaign, simulate, write_campaign

# Open-loop runs for fitting a surrogate.
excitation = simulate("excitation", runs=4, seed=0, envelope="public")
pressure = excitation[0]["p_cc"]
print(f"{excitation.names[0]}: p_cc from {pressure.min():.1f} to {pressure.max():.1f} bar")

# A folder is written in parts. After an interruption, the same call goes on where it stopped.
write_campaign("fault-runs", Campaign(campaign="faults", runs=20, seed=1, scatter=True))
print(Counter(str(run["fault"].values[-1]) for run in lumen_id.read("fault-runs")))

# One firing as a test stand would log it: start-up, a bearing that fails 10 s into the main stage, shutdown.
firing = simulate("faults", faults=[Fault("bearing_ftp", 0.15, onset=10, ramp=2)], style="hot-fire")[0]
firing.to_dataframe().to_csv("firing.csv")
print(f"firing.csv: {firing.sizes['time']} rows, t_rc read in {firing['t_rc'].notnull().mean():.0%} of them")
