"""Reading real test logs, importing large ones, and storing many runs.

``python -m benchmarks.campaigns.logs [SHARE]`` prints only the speeds of importing, with files of that share of
their size.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks._table import Table, best_time
from benchmarks.campaigns._log_writers import WRITERS, Log
from lumen_id import fit, predict
from lumen_id.datasets import Runs, channels_with_role, make_run, read, save_runs, summarize
from lumen_id.engine import simulate

# A file, the option that it needs, and the channel whose peak is shown.
REAL_LOGS = [
    ("ecu_export.csv", "TU Wien Space Team", {}, "chamber_pressure"),
    ("KNSB_250220_pressure_raw.csv", "HANARO", {}, "5600 Pressure"),
    ("KNSB_250220_thrust_raw.csv", "HANARO", {}, "column_2"),
    ("V3-3-1.TXT", "Bestsage/Hybrid-Rocket-Engine", {}, "PRESSURE"),
    ("V2-1-2.TXT", "Bestsage/Hybrid-Rocket-Engine", {}, "PRESSURE"),
    ("ignition_test_29_03_2026.csv", "Southampton COMET", {"time": "t"}, "P_o"),
    ("HF1_fulltest.mat", "Johns Hopkins AstroJays", {}, "PTC1"),
    ("DataLog_*.tdms", "Purdue Space Program", {"rate": 1000}, "tc-ox-201"),
]
# A format, its file, its library, and how that loads every channel of ``path``.
FORMATS = [
    (
        "LabVIEW .lvm",
        "labview.lvm",
        "lvm_read",
        "lvm_read.read(path, read_from_pickle=False, dump_file=False)",
    ),
    ("MDF4", "mdf_4.mf4", "asammdf", "list(asammdf.MDF(path).iter_channels())"),
    ("Modelica", "modelica.mat", "scipy.io", "scipy.io.loadmat(path)"),
    ("Simulink, version 5", "simulink.mat", "scipy.io", "scipy.io.loadmat(path, simplify_cells=True)"),
    (
        "Simulink, version 7.3",
        "simulink_7_3.mat",
        "h5py",
        "[a[...] for a in h5py.File(path)['#refs#'].values()]",
    ),
    ("EcosimPro", "ecosim.rpt", "pandas", "pandas.read_csv(path, sep='=', skiprows=2, header=None)"),
    ("JSON lines", "lines.jsonl", "pyarrow.json", "pyarrow.json.read_json(path)"),
    (
        "Oscilloscope CSV",
        "oscilloscope.csv",
        "pandas",
        "pandas.read_csv(path, sep=';', skiprows=2, header=None)",
    ),
    (
        "Long table",
        "long.csv",
        "pandas",
        "pandas.read_csv(path).pivot(index='time [s]', columns='tag', values='value')",
    ),
]
_PEAK_MEMORY = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def run(data: Path) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        return [
            _real_logs(data / "test-stand-logs"),
            _large_log(Path(folder)),
            _other_formats(Path(folder)),
            _many_runs(Path(folder)),
            _hot_fire(Path(folder)),
        ]


def _real_logs(folder: Path) -> Table:
    rows = []
    for pattern, credit, options, name in REAL_LOGS:
        runs = summarize(next(folder.glob(pattern)), channel_map=options).runs
        channel = runs[-1].channels[name]
        rows.append(
            [
                f"`{pattern}` ({credit})",
                " ".join(f"`--{key} {value}`" for key, value in options.items()) or "none",
                " and ".join(str(found.samples) for found in runs),
                len(runs[-1].channels),
                f"{runs[-1].duration_s:.3f}",
                f"`{name}` {channel.max:.7g} {channel.unit} at {channel.max_at_s:.3f} s",
            ]
        )
    method = "What `lumen-id info` finds in logs of rocket tests, as their teams saved them."
    return Table("Real test logs", method, ["File", "Option", "Rows", "Channels", "Seconds", "Peak"], rows)


def _process(code: str) -> tuple[float, float, float]:
    """Wall time, processor time and peak memory in bytes of the faster of two processes (Linux only)."""
    results = []
    for _ in range(2):
        start, used = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run([sys.executable, "-c", code + _PEAK_MEMORY], check=True, capture_output=True)
        memory = 1024.0 * int(done.stdout.split()[-1])
        results.append((time.perf_counter() - start, sum(os.times()[2:4]) - used, memory))
    return min(results)


def _import(path: Path) -> tuple[float, float, float]:
    command = ["import", str(path), "--out", str(path.with_name("imported.nc"))]
    return _process(f"from lumen_id.cli import main; assert main({command!r}) == 0")


def _other_formats(folder: Path, size: float = 1e8, channels: int = 15) -> Table:
    def write(file: str, samples: int) -> Path:
        values = np.round(np.random.default_rng(0).normal(50, 20, (channels, samples)), 4)
        named = {f"c{number}": row for number, row in enumerate(values)}
        WRITERS[file](Log(0.001, named, dict.fromkeys(named, "bar")), folder / file)
        return folder / file

    rows = []
    for name, file, library, call in FORMATS:
        path = write(file, round(10_000 * size / write(file, 10_000).stat().st_size))
        peer, ours = _process(f"import {library}; path = {str(path)!r}; {call}"), _import(path)
        scope = {"path": str(path), library.partition(".")[0]: __import__(library)}
        calls = best_time(partial(eval, call, scope), 2), best_time(partial(read, path), 2)
        rows.append([name, f"`{library}`", peer[0], ours[0], ours[0] / peer[0], *calls, calls[1] / calls[0]])
        path.unlink()
    return Table(
        f"Importing {size / 1e6:,.0f} MB in other formats",
        f"Time and {channels} channels. Seconds, best of two: first as whole processes, then as calls in a running "
        "one. The library only loads the file. `read` also hashes it and checks its clock, and `import` then writes "
        "checksummed runs through to the disk. EcosimPro has no library, so pandas only splits its lines.",
        ["Format", "Library", "Its process", "`lumen-id import`", "Ratio", "Its call", "`read`", "Ratio"],
        rows,
    )


def _large_log(folder: Path, size: float = 1e9, channels: int = 15) -> Table:
    path, block = folder / "large.csv", io.StringIO()
    np.savetxt(block, np.random.default_rng(0).normal(50, 20, (20_000, channels)), "%.4f", ",")
    lines, rows = block.getvalue().splitlines(), 0
    with path.open("w") as file:
        file.write(",".join(["time", *(f"c{number}" for number in range(channels))]) + "\n")
        while file.tell() < size:
            file.write("".join(f"{row / 1000},{line}\n" for row, line in enumerate(lines, rows)))
            rows += len(lines)
    peer = _process(f"import pandas; pandas.read_csv({str(path)!r})")
    ours = _import(path)
    numbers = 8 * rows * (channels + 1)
    return Table(
        f"Importing a {size / 1e9:g} GB CSV",
        f"{rows:,} rows of time and {channels} channels, {numbers / 1e6:,.0f} MB as float64. Whole "
        "processes, best of two. `import` parses on all cores, hashes the log, and writes checksummed "
        "runs through to the disk.",
        ["Program", "Seconds", "Time / pandas", "Processor seconds", "Peak memory / numeric data"],
        [
            [name, seconds, seconds / peer[0], used, memory / numbers]
            for name, (seconds, used, memory) in (("`pandas.read_csv`", peer), ("`lumen-id import`", ours))
        ],
    )


def _many_runs(folder: Path, channels: int = 30) -> Table:
    values = np.random.default_rng(0).normal(size=(channels, 1200))
    one = make_run(
        np.arange(1200) / 20, {f"c{n}": row for n, row in enumerate(values)} | {"fault": ["healthy"] * 1200}
    )
    path, rows = folder / "runs.nc", []
    for count in (100, 1000):
        runs = [one.assign_attrs(name=f"run_{number}") for number in range(count)]
        store = best_time(lambda runs=runs: save_runs(runs, path), 2)
        rows.append([count, store, best_time(lambda: read(path), 2), best_time(lambda: list(read(path)), 2)])
    method = f"One-minute runs at 20 Hz, with {channels} channels and a label. Seconds, best of two."
    return Table("Stored runs", method, ["Runs", "Store", "Open", "Open and build every Dataset"], rows)


def _export(run: xr.Dataset, path: Path, random: np.random.Generator) -> None:
    """Save a run as a test stand might: amid idling, in its own units, with a jittery clock and lost rows."""
    frame = run[channels_with_role(run, "command") + channels_with_role(run, "sensor")].to_dataframe()
    frame = frame.iloc[np.r_[np.tile(np.arange(20), 120), : len(frame)]].reset_index(drop=True)
    other_units = {"bar": ("psig", 14.503774, -14.695949), "K": ("°C", 1, -273.15)}
    columns = {}
    for name in frame:
        unit, scale, offset = other_units.get(run[name].units, (run[name].units, 1, 0))
        columns[f"{name.upper()} [{unit}]" if unit else name.upper()] = frame[name] * scale + offset
    seconds = np.arange(len(frame)) / 20 + random.uniform(0, 0.008, len(frame))
    stamps = pd.Timestamp("2025-06-14 14:03") + pd.to_timedelta(seconds, "s")
    table = pd.DataFrame({"Time": stamps.strftime("%d.%m.%Y %H:%M:%S,%f"), **columns})
    text = table[random.random(len(table)) > 0.005].to_csv(
        sep=";", decimal=",", index=False, float_format="%.6g"
    )
    path.write_bytes(f"Test stand export\n\n{text[:-30]}".encode("cp1252"))


def _hot_fire_errors(folder: Path, seed: int) -> list[list[float]]:
    """Free-run errors in percent of the models from the clean campaign and from the raw logs."""
    logs = folder / f"raw_{seed}"
    logs.mkdir()
    for index, firing in enumerate(simulate("excitation", runs=8, seed=seed, style="hot-fire")):
        _export(firing, logs / f"firing_{index}.csv", np.random.default_rng([seed, index]))
    test = simulate("excitation", runs=4, seed=seed + 1000)
    outputs = ["p_cc", "r_of"]
    raw = read(logs, burn=True, channel_map={"channels": {"p_cc": {"to": "bar"}, "r_of": {}}})

    sensors = gymnasium.make("lumen_id.engine:lumen_id/Case1-v0").unwrapped.sensors
    delays = {sensor.name: sensor.delay for sensor in sensors}

    def errors(runs: Runs) -> list[float]:
        model = fit(runs, inputs=["u_tfv", "u_tov"], outputs=outputs)
        shares = [
            [abs(found[name] / run[f"{name}_true"].shift(time=delays[name]) - 1).mean() for name in outputs]
            for run, found in zip(test, predict(model, test), strict=True)
        ]
        return (100 * np.mean(shares, axis=0)).tolist()

    return [errors(simulate("excitation", runs=8, seed=seed)), errors(raw)]


def _hot_fire(folder: Path) -> Table:
    rows = []
    for seed in (0, 100, 200):
        clean, raw = _hot_fire_errors(folder, seed)
        rows.append([seed, *clean, *raw, raw[0] / clean[0], raw[1] / clean[1]])
    return Table(
        "Fitting from raw hot-fire logs",
        "Our engine, not LUMEN: eight 60 s firings, default fit, free-run error in percent on four new "
        "clean runs, against the true values shifted by the sensor delay. The raw logs add idling, "
        "start-up, shutdown, slow and quantised sensors, drop-outs, lost rows, a jittery wall clock, psig, "
        "decimal commas and a cut-off last line. They are read with `--burn`.",
        ["Seed", "Clean p_cc", "Clean R_OF", "Raw p_cc", "Raw R_OF", "Ratio p_cc", "Ratio R_OF"],
        rows,
    )


if __name__ == "__main__":
    share = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    with tempfile.TemporaryDirectory() as scratch:
        for measure, full_size in (_large_log, 1e9), (_other_formats, 1e8):
            print(measure(Path(scratch), share * full_size).markdown(), flush=True)
