"""The review of whole firings, and the run-wise model, against a band of standard deviations and classifiers."""

import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier

from benchmarks._cost import PROGRAM, command
from benchmarks._table import Table
from lumen_id import read, review
from lumen_id.datasets import channel_matrix, channels_with_role, make_run, write_table
from lumen_id.engine import simulate

BASELINES = {5: 10, 10: 30, 30: 10}  # how many there are of each size
HEALTHY, FAULTY = 40, 25  # firings that are reviewed against each
SEEDS = 2
WITHIN = 0.2 + 1e-6  # seconds


def run(data: Path) -> list[Table]:
    return [_real(data / "firings"), _gas_generator(), _repeated(data / "faults"), _speed()]


def _real(folder: Path) -> Table:
    lab = folder / "lab"
    good = read(lab / "good")
    reviews = review([lab / "misfire.csv", lab / "firing_4.csv"], baseline=good).runs
    cases = [(run, "4 good firings") for run in reviews]
    cases += [(run, "the other 3") for run in review(good, baseline=good).runs]
    cases.append((review(folder / "hybrid_motor.csv").runs[0], "none"))
    return Table(
        "Real firings of small hybrid motors",
        '`review` with default settings. The labels "good" and "misfire" are model-labelled, from the traces. The '
        "four good firings were in view while the method was designed, and the other three logs were "
        "not, except for the limit of a gross failure against one or two firings.",
        ["Firing", "Baseline", "Verdict", "Findings"],
        [
            [
                run.name,
                baseline,
                run.verdict,
                ", ".join(f"{f.channel} at {f.start_s:g} s" for f in run.findings),
            ]
            for run, baseline in cases
        ],
    )


def _logged(run: xr.Dataset) -> xr.Dataset:
    """Without the truth that only a simulator has."""
    return run[channels_with_role(run, "command") + channels_with_role(run, "sensor")]


def _band(baseline: list[xr.Dataset], runs: list[xr.Dataset]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each run, its times and the largest deviation of any sensor from the baseline's mean at each."""
    sensors = channels_with_role(baseline[0], "sensor")
    family = np.array([channel_matrix(run, sensors) for run in baseline])
    mean, deviation = family.mean(axis=0), family.std(axis=0, ddof=1)
    deviation = np.maximum(deviation, 1e-3 * np.ptp(mean, axis=0))
    return [
        (run["time"].values, np.max(np.abs(channel_matrix(run, sensors) - mean) / deviation, axis=1))
        for run in runs
    ]


def _gas_generator() -> Table:
    rows: list[list[object]] = []
    for size, count in BASELINES.items():
        accused, delays, bands, kinds, effects = [], [], [], [], []
        for seed in range(3000, 3000 + count):
            runs = list(
                map(_logged, simulate("firings", plant="gas-generator", runs=size + HEALTHY, seed=seed))
            )
            drawn = simulate("faults", plant="gas-generator", runs=FAULTY, seed=seed + 1000)
            faulty = [_logged(run) for run in drawn if run.attrs["faults"]]
            results = review(runs[size:] + faulty, baseline=runs[:size]).runs
            accused.append([result.verdict == "abnormal" for result in results[:HEALTHY]])
            for own, result in zip(faulty, results[HEALTHY:], strict=True):
                kinds.append(own.attrs["faults"][0]["name"].split("_")[0])
                effects.append(own.attrs["first_effect"])
                delays.append(
                    result.findings[0].start_s - effects[-1] if result.verdict == "abnormal" else np.nan
                )
            bands.append(_band(runs[:size], runs[size:] + faulty))
        rows.append([size, "`review`", *_figures(np.array(accused), np.array(delays), kinds)])
        largest = np.array([[scores.max() for _, scores in own[:HEALTHY]] for own in bands])
        limit = np.quantile(largest, 0.98)
        crossed = [
            t[(s > limit).argmax()] if s.max() > limit else np.nan for own in bands for t, s in own[HEALTHY:]
        ]
        rows.append(
            [
                size,
                f"Mean ± {limit:.1f} deviations",
                *_figures(largest > limit, np.subtract(crossed, effects), kinds),
            ]
        )
    return Table(
        "Starts of the gas-generator engine",
        f"There are {BASELINES[10]} baselines of 10 firings, and {BASELINES[5]} of each other size. "
        f"Each reviews {HEALTHY} healthy firings and about {FAULTY * 4 // 5} with a "
        "fault of the start, from the commands and sensors alone. The first visible effect is where a reading "
        "leaves the same firing without the fault by four deviations of its noise. "
        "The peer is a band about the baseline's mean, "
        "whose width is chosen in hindsight to flag 2 % of these healthy firings. The review's constants were chosen "
        "on other seeds of this engine, and its rate for large departures on these. "
        "Its figures are not LUMEN's. All figures are percentages.",
        [
            *(
                "Baseline firings",
                "Method",
                "Healthy called abnormal",
                "With the worst baseline",
                "Faulty found",
            ),
            *("Late ignition", "Slow valve", "Weak starter", "First finding within 0.2 s"),
        ],
        rows,
    )


def _figures(accused: np.ndarray, delays: np.ndarray, kinds: list[str]) -> list[float]:
    found = np.isfinite(delays)
    by_kind = [found[np.array(kinds) == kind].mean() for kind in ("late", "slow", "weak")]
    shares = (
        accused.mean(),
        accused.mean(axis=1).max(),
        found.mean(),
        *by_kind,
        np.mean(abs(delays[found]) <= WITHIN),
    )
    return [round(100 * float(share), 1) for share in shares]


def _repeated(folder: Path) -> Table:
    rows = []
    for name, classes in ("hydraulic", ["pump"]), ("propulsion", None):
        train, test = (folder / name / f"{part}.csv.gz" for part in ("train", "test"))
        truth = pd.read_csv(test).groupby("run", sort=False)["fault"].last()
        counted = truth.isin(classes) if classes else ~truth.isin(["healthy", "unknown"])
        answers = {
            f"`fit-diagnoser --label`, seed {seed}": _diagnosed(train, test, seed) for seed in range(SEEDS)
        }
        for method, said in (answers | _classified(train, test)).items():
            said, healthy = said[truth.index], truth == "healthy"
            alarm = ~said.isin(["healthy", "undecided"])
            counts = (
                (alarm, healthy),
                (said == "undecided", healthy),
                (alarm, ~healthy),
                (said == truth, counted),
            )
            rows.append(
                [name, method, *(f"{(which & among).sum()} of {among.sum()}" for which, among in counts)]
            )
    return Table(
        "Repeated sequences",
        "Runs of the test parts, through the commands with default settings. A run is accused if any sample has an "
        "alarm, and its name is the commonest among those. Named are the pump leaks of `hydraulic`, and the known "
        "faults of `propulsion`, whose test has a craft that the training lacks. The peers see each sensor's mean "
        "and deviation in twelve equal parts of a run (trees), or its mean (discriminant). The method was designed "
        "on the training parts, but for the rule that calls a far fault unknown.",
        ["Data", "Method", "Healthy accused", "Healthy undecided", "Faulty found", "Named"],
        rows,
    )


def _diagnosed(train: Path, test: Path, seed: int) -> pd.Series:
    with tempfile.TemporaryDirectory() as folder:
        stored, out = f"{folder}/diagnoser.nc", f"{folder}/out.csv"
        command(f"fit-diagnoser {train} --label fault --seed {seed} --workers 1 --out {stored}")
        subprocess.run(
            [*PROGRAM, "diagnose", stored, test, "--workers", "1", "--out", out], capture_output=True
        )
        runs = pd.read_csv(out, usecols=["run", "alarm", "fault"]).groupby("run")
    return runs.apply(lambda run: run["fault"][run["alarm"] > 0].mode().get(0, run["fault"].iloc[-1]))


def _classified(train: Path, test: Path) -> dict[str, pd.Series]:
    def features(path: Path, parts: int) -> tuple[pd.DataFrame, pd.Series]:
        table = pd.read_csv(path)
        sensors = table.drop(columns=["run", "time", "fault", "u_valve"], errors="ignore")
        part = (parts * table["time"] / (table["time"].max() + 1e-9)).astype(int)
        values = (
            sensors.groupby([table["run"], part]).agg(["mean", "std"] if parts > 1 else ["mean"]).unstack()
        )
        return values, table.groupby("run")["fault"].last()

    peers = {"Extra trees": (ExtraTreesClassifier(300, random_state=0), 12)}
    peers["Linear discriminant"] = LinearDiscriminantAnalysis(), 1
    answers = {}
    for name, (peer, parts) in peers.items():
        (known, labels), (new, _) = features(train, parts), features(test, parts)
        answers[name] = pd.Series(peer.fit(known.to_numpy(), labels).predict(new.to_numpy()), new.index)
    return answers


def large_firing(seed: int, *, fault: bool = False) -> xr.Dataset:
    """A command and 99 sensors at 1 kHz for 60 s. The fault is a dip of 20 ms in the last of them."""
    plant, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    seconds, gains = np.arange(60_000) / 1000, random.normal(1, 0.01, 3)
    channels = {"u_valve": np.interp(seconds, [4.999, 5, 30, 32, 54.999, 55], [0, 1, 1, 0.7, 0.7, 0])}
    for j in range(99):
        response = (
            pd.Series(channels["u_valve"])
            .ewm(alpha=plant.uniform(0.001, 0.02), adjust=False)
            .mean()
            .to_numpy()
        )
        values = plant.uniform(10, 100) * (gains[j % 3] * response + random.normal(0, 0.005, len(seconds)))
        channels[f"s{j}" if j else "p_cc"] = values.round(3)
    channels["s98"][20_000:20_020] *= 0.5 if fault else 1
    return make_run(seconds, channels, name=f"firing_{seed}")


def _processor_time(arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(arguments, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _speed() -> Table:
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for form in "nc", "csv":
            for seed in range(10):
                write_table(large_firing(seed), folder / form / f"firing_{seed}.{form}")
            write_table(large_firing(10, fault=True), last := folder / f"firing_10.{form}")
            line = [
                "review",
                str(last),
                "--baseline",
                str(folder / form),
                "--report",
                str(folder / "page.html"),
            ]
            rows.append(
                [f"`review --report` from {form} files", f"{_processor_time([*PROGRAM, *line]):.1f} s"]
            )
        reading = f"import glob, pandas; [pandas.read_csv(f) for f in glob.glob('{folder}/**/*.csv', recursive=True)]"
        rows.append(
            ["pandas, only reading those csv files", f"{_processor_time([PROGRAM[0], '-c', reading]):.1f} s"]
        )
        rows.append(["The report's size", f"{(folder / 'page.html').stat().st_size / 1e6:.1f} MB"])
        rows += _in_a_browser(folder / "page.html")
    return Table(
        "Speed of a review",
        "A firing of 100 channels at 1 kHz for 60 s against ten others. Commands are timed in processor seconds, "
        "from the start of Python. The page is timed by the clock in Chromium without a graphics card.",
        ["What", "Cost"],
        rows,
    )


def _in_a_browser(page: Path) -> list[list[object]]:
    from playwright.sync_api import sync_playwright

    zoom = """async () => {
        const start = performance.now();
        document.querySelector(".tools button[value=in]").click();
        await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
        return performance.now() - start;
    }"""
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.locator(".panel").nth(3).scroll_into_view_if_needed()
        tab.locator("canvas").first.wait_for()
        opening = time.perf_counter() - start
        tab.wait_for_timeout(1000)
        slowest = max(tab.evaluate(zoom) for _ in range(8))
    return [["Opening it", f"{opening:.1f} s"], ["The slowest of eight zooms", f"{slowest:.0f} ms"]]
