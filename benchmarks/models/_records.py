"""The public identification benchmarks as runs, split as their authors prescribe."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import xarray as xr
from scipy.io import loadmat

from lumen_id.datasets import make_run


@dataclass(frozen=True)
class Benchmark:
    """The first ``warmup`` samples of each test run set the state. Errors are multiplied by ``factor``."""

    train: list[xr.Dataset]
    tests: list[xr.Dataset]
    warmup: int
    factor: float = 1.0

    def channels(self, prefix: str) -> list[str]:
        return [str(name) for name in self.train[0].data_vars if str(name).startswith(prefix)]


def _run(u: np.ndarray, y: np.ndarray, dt: float) -> xr.Dataset:
    channels = {
        f"{prefix}{i}": column
        for prefix, values in (("u_", u), ("y_", y))
        for i, column in enumerate(np.reshape(values, (len(values), -1)).T)
    }
    return make_run(dt * np.arange(len(u)), channels)


def silverbox(folder: Path) -> Benchmark:
    stored = loadmat(folder / "silverbox.mat")
    u, y = stored["V1"].ravel(), stored["V2"].ravel()
    spans = [(40650, 105712), (105712, 127400), (100, 40575), (100, 32100)]
    runs = [_run(u[a:b], y[a:b], 1 / 610.35) for a, b in spans]
    return Benchmark(runs[:1], runs[1:], 50, 1e3)


def wiener_hammerstein(folder: Path) -> Benchmark:
    pieces = []
    for part in ("train", "valid", "test"):
        with h5py.File(folder / f"WienerHammerstein_{part}.hdf5") as file:
            pieces.append([file[name][:].ravel() for name in "uy"])
    u, y = np.concatenate(pieces, axis=1).astype(np.float64)
    train, test = (_run(u[a:b], y[a:b], 1 / 51200) for a, b in [(5200, 105200), (105200, 184000)])
    return Benchmark([train], [test], 50, 1e3)


def cascaded_tanks(folder: Path) -> Benchmark:
    table = pd.read_csv(folder / "cascaded_tanks.csv")
    train, test = (
        _run(table[f"u{part}"].to_numpy(), table[f"y{part}"].to_numpy(), 4.0) for part in ("Est", "Val")
    )
    return Benchmark([train], [test], 50)


def emps(folder: Path) -> Benchmark:
    stored = [loadmat(folder / name) for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat")]
    train, test = (_run(record["vir"], record["qm"], 1e-3) for record in stored)
    return Benchmark([train], [test], 20, 1e3)


def coupled_drives(folder: Path) -> Benchmark:
    table = pd.read_csv(folder / "coupled_drives.csv")
    pairs = [(table[f"u{n}"].to_numpy(), table[f"z{n}"].to_numpy()) for n in (11, 12)]
    train, tests = (
        [_run(u[part], y[part], 0.02) for u, y in pairs] for part in (slice(400), slice(400, None))
    )
    return Benchmark(train, tests, 10)


def daisy(path: Path, inputs: int, dt: float) -> Benchmark:
    """DaISy prescribes no split, so the last third is the test."""
    table = np.loadtxt(path)[:, 1:]
    train, test = (
        _run(part[:, :inputs], part[:, inputs:], dt) for part in np.split(table, [2 * len(table) // 3])
    )
    return Benchmark([train], [test], 50)
