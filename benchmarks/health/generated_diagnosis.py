"""Diagnosis of generated plants: at four sample rates, and from few runs."""

from pathlib import Path

import numpy as np

from benchmarks._table import Table
from benchmarks.health._pca import Pca
from benchmarks.health._plants import PUMP_FAULTS, Rig, pump
from lumen_id.diagnosis import diagnose_runs, fit_diagnoser, score

RATES, RUNS_PER_FAULT = (2, 20, 200, 2000), 4
FIRST_PLANT, PLANTS = 1000, 50  # the design was developed on seeds below 30


def run(data: Path) -> list[Table]:
    return [sample_rates(), few_runs()]


def sample_rates() -> Table:
    rows, names = [], {}
    for rate in RATES:
        diagnoser = fit_diagnoser(healthy := [pump(seed, rate) for seed in range(6)])
        test = [pump(500 + seed, rate, fault) for fault in PUMP_FAULTS for seed in range(RUNS_PER_FAULT)]
        scores, pca = score(diagnoser, test, label="fault"), Pca(healthy)
        names[rate], delays = [e.verdict for e in scores.events], np.array([e.delay for e in scores.events])
        on_sensor = np.array([event.fault.startswith("sensor_") for event in scores.events])
        peer = np.array([np.mean(pca.alarms(run).reshape(2, -1), axis=1) for run in test]).mean(axis=0)
        shares = scores.false_alarm_rate, scores.detection_rate, scores.overall.named
        rows.append(
            [rate, diagnoser.model.ports.dt, *(100 * share for share in shares)]
            + [float(np.nanmedian(delays[kind])) for kind in (on_sensor, ~on_sensor)]
            + (100 * peer).tolist()
        )
    for rate, row in zip(RATES, rows, strict=True):
        row.insert(5, 100 * float(np.mean(np.equal(names[rate], names[20]))))
    return Table(
        "One plant at four sample rates",
        f"A simulated pump with time constants of 0.2 to 3 s, from six healthy runs of 80 s, with default settings. "
        f"Each rate has the same {len(PUMP_FAULTS) * RUNS_PER_FAULT} faulty runs: three sensors with a bias, a stuck "
        "valve, and two valves that become four times as slow. A run's name is what most of its alarms say. PCA is "
        "as for the [real rigs](#real-rigs).",
        [
            "Rate, Hz",
            "Step, s",
            "False alarms, %",
            "Detected, %",
            "Runs named rightly, %",
            "Named as at 20 Hz, %",
            "Median delay, s: sensors",
            "valves",
            "PCA: false alarms, %",
            "detected, %",
        ],
        rows,
    )


def few_runs() -> Table:
    found = []
    for rig in map(Rig, range(FIRST_PLANT, FIRST_PLANT + PLANTS)):
        diagnoser = fit_diagnoser(healthy := [rig.run(number) for number in range(rig.healthy_runs)])
        test, pca = [rig.run(100 + number) for number in range(20)], Pca(healthy)
        faulty = [rig.run(200 + number, bias=0.5) for number in range(4)]
        rate = np.mean([result["alarm"] for result in diagnose_runs(diagnoser, test)])
        low, high = diagnoser.summary["false_alarm_interval"]
        detected = score(diagnoser, faulty, label="fault").detection_rate
        peer = np.mean(list(map(pca.alarms, test))), np.mean([pca.alarms(run)[150:] for run in faulty])
        found.append((rig.healthy_runs, low <= rate <= high, high, rate, detected, *peer))
    table, rows = np.array(found), []
    for least, most in ((3, 5), (6, 10), (3, 10)):
        some = 100 * table[(table[:, 0] >= least) & (table[:, 0] <= most), 1:]
        means = some.mean(axis=0).tolist()
        medians = np.median(some, axis=0).tolist()
        rows.append((f"{least} to {most}", len(some), means[0], *medians[1:3], some[:, 2].max(), *means[2:]))
    return Table(
        "False alarms from few runs",
        f"{PLANTS} generated plants with up to two commands, unmeasured disturbances, drifting sensors, heavy tails "
        "and scatter between runs, with default settings and so a stated rate of 0.01 %. A run has 300 samples. The "
        "rate is measured on 20 new runs, and detection on a bias of about half a standard deviation of one sensor.",
        [
            "Healthy runs",
            "Plants",
            "Within the stated interval, %",
            "Its median upper end, %",
            "False alarms, %: median",
            "worst",
            "mean",
            "Detected, %",
            "PCA: false alarms, %",
            "detected, %",
        ],
        rows,
    )
