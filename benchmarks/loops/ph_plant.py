"""The same code on a plant from another field: target-gym's pH neutralisation.

target-gym's dependencies exclude ours, so the study runs in an environment of its own. TARGET_GYM_PYTHON
names its interpreter. Without, one is made in the user's cache folder, with pip.
"""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks._environment import interpreter
from benchmarks._table import Table

ROOT = Path(__file__).parents[2]
# What lumen_id needs to fit and control, beyond what target-gym brings. torch is not among it.
_NEEDS = (
    "target-gym==0.6.1 daqp h5netcdf[h5py] lazy-loader loky numba pint pyarrow threadpoolctl tomli-w xarray"
)


def run(data: Path) -> list[Table]:
    command = [interpreter("target-gym", _NEEDS), "-W", "ignore", "-m", "benchmarks.loops._ph_study"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    study = json.loads(printed.splitlines()[-1])
    results = {name: np.array(table) for name, table in study["results"].items()}
    labels = {
        "shipped": "target-gym's PID, as shipped",
        "retuned": "target-gym's PID, retuned and started without a bump",
        "default": "our MPC, default settings",
        "tuned": "our MPC, tuned",
    }
    rows = []
    for name, label in labels.items():
        gains = [results[name][:, 0] - results[other][:, 0] for other in ("shipped", "retuned")]
        paired = [f"{gain.mean():+.1f} ± {1.96 * gain.std(ddof=1) / len(gain) ** 0.5:.1f}" for gain in gains]
        means = results[name].mean(axis=0).tolist()
        rows.append([label, f"{means[0]:.1f}", *paired, *means[1:]])
    pid = ", ".join(f"{gain:.3g}" for gain in study["gains"])
    speed = "quick" if study["quick"] else "default"
    method = (
        "target-gym 0.6.1's `PHNeutralization`, with its hidden buffer flow, on seeds 0 to 49. The return "
        "is that package's own, and at most 300. We fit a Wiener model (`fit` finds order "
        f"{study['orders'][0]}) to 20 episodes of random steps, from pH and command alone, and run `Mpc` on "
        "it. The library is unchanged. Both tunings maximise the return on 12 other seeds. They chose "
        f"order {study['orders'][1]}, the {speed} filter, a horizon of {study['horizon']:g} s and a move "
        f"weight of {study['move_weight']:g}, and the PID gains {pid}. Differences are paired, with 95 % "
        "intervals."
    )
    header = [
        "Controller",
        "Return",
        "Over the shipped PID",
        "Over the retuned PID",
        "Mean error, pH",
        "Travel, strokes",
    ]
    return [Table("Identification and control from observations alone", method, header, rows)]
