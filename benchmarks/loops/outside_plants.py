"""`design` on plants from other fields: target-gym's pH plant, cement kiln, glass furnace and reactor.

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
# What lumen_id needs to design a controller, beyond what target-gym brings. torch is not among it.
_NEEDS = (
    "target-gym==0.6.1 daqp h5netcdf[h5py] lazy-loader loky numba pint pyarrow sysidentpy threadpoolctl tomli-w "
    "tqdm xarray"
)
REPORTED, RECORDED, TUNING, SAMPLES = range(30), range(10), range(1000, 1008), 9000
KINDS = ("adaptive-mpc", "scenario-mpc")
_LABELS = {"shipped": "PID, as shipped", "retuned": "PID, retuned", "oracle": "oracle: target-gym's MPC"}


def _row(name: str, results: dict[str, np.ndarray]) -> list[object]:
    own, cells = results[name], []
    for other in ("shipped", "retuned"):
        gains = 100 * (own[:, 0] - (theirs := results[other][: len(own), 0])) / theirs.mean()
        cells.append(
            f"{gains.mean():+.1f} ± {1.96 * gains.std(ddof=1) / len(own) ** 0.5:.1f}" * (name != other)
        )
    returns = [f"{value:,.1f}" for value in (own[:, 0].mean(), np.percentile(own[:, 0], 10))]
    return [_LABELS.get(name, f"`{name}`"), *returns, *cells, *(own[:, 1:].mean(axis=0).tolist() or ("", ""))]


def run(data: Path) -> list[Table]:
    command = [interpreter("target-gym", _NEEDS), "-W", "ignore", "-m", "benchmarks.loops._target_gym"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = []
    for plant, study in json.loads(printed.splitlines()[-1]).items():
        results = {name: np.array(table) for name, table in study.items()}
        rows += [[plant.replace("_", " "), *_row(name, results)] for name in results]
        if KINDS[0] not in results:
            rows.append([rows[-1][0], "`design` refuses its model as too poor", *[""] * 6])
    method = (
        f"Four plants of target-gym 0.6.1, with their hidden disturbances, on its seeds 0 to {len(REPORTED) - 1}. "
        f"The return is that package's own. `lumen-id design` has its defaults, and about {SAMPLES:,} samples of "
        "the observations under random steps. For the kiln those are added to the shipped PID's actions, and the "
        "task declares its feed as a disturbance. The design was developed with other seeds of these plants in "
        "view. The retuned PID starts without a bump, and has the gains of the best return on "
        f"{len(TUNING)} other seeds of the plant itself. The oracle knows the equations and the state. Its "
        f"returns are those that the package records, for the first {len(RECORDED)} seeds. For the reactor those "
        "are of other episodes, and are left out. Differences are paired, with 95 % intervals."
    )
    header = ["Plant", "Controller", "Return", "Its 10th percentile", "Over the shipped PID, %"]
    header += ["Over the retuned PID, %", "Mean error", "Travel, strokes"]
    return [Table("Control from observations alone", method, header, rows)]
