"""The demo's summary, picture and report."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._files import PathLike, atomic, check_writable
from lumen_id._workers import Workers, as_workers
from lumen_id.diagnosis import verdict
from lumen_id.reports._demo_chain import FACTORS, LEAK, SENSORS, TURBINE_LOSS, Chain, run_chain
from lumen_id.reports._diagnosis import add_diagnosis
from lumen_id.reports._evaluation import add_episode
from lumen_id.reports._page import BAND_95, RED, STAND_IN, Page, finish_grid, mark_onsets, plot, shade

_AGEING = FACTORS[:3]
_TRUTH: dict[str, Any] = {"color": "k", "linestyle": "--", "linewidth": 0.9}
_NEXT = {
    "see what the training runs hold": "info runs.nc",
    "fire with a random fault": "simulate --case 7 --runs 1 --seed 1 --envelope public --out test.nc",
    "diagnose that firing": "diagnose diagnoser.nc test.nc --out flags.csv --report test.html",
    "train a policy in the surrogate": "train-policy diagnoser.nc --envelope public --out policy.nc",
}


def demo(folder: PathLike = "lumen-demo", *, workers: Workers | None = None) -> str:
    """Run the whole chain on the built-in engine, write its files to ``folder``, and return a summary."""
    out = Path(folder)
    check_writable(out / "report.html")
    chain = run_chain(as_workers(workers))
    findings = _findings(chain)
    chain.training.save(out / "runs.nc")
    chain.diagnoser.model.save(out / "model.nc")
    chain.diagnoser.save(out / "diagnoser.nc")
    with atomic(out / "overview.png") as scratch, plot(scratch, 2, 2, row_height=2.4, share_x=False) as axes:
        _draw_overview(axes, chain)
    _report(chain, findings).save(out / "report.html")
    lines = [f"{title:<9} {text}" for title, text in findings.items()]
    return "\n".join([*lines, STAND_IN, f"Report: {out / 'report.html'}"])


def _percent(values: xr.DataArray, truth: xr.DataArray) -> float:
    return float(100 * np.mean(np.abs(values.to_numpy() / truth.to_numpy() - 1)))


def _findings(chain: Chain) -> dict[str, str]:
    (unseen, prediction), (worn, health), (_, diagnosis) = chain.prediction, chain.ageing, chain.fault
    samples = sum(run.sizes["time"] for run in chain.training)
    errors = [f"{name} {_percent(prediction[name], unseen[name]):.2f} %" for name in chain.task.tracked]
    factors = [f"{name} {health[name][-1]:.3f} (true {worn[name][-1]:.3f})" for name in _AGEING]
    alarms = diagnosis["time"].to_numpy()[(diagnosis["alarm"] > 0) & (diagnosis["time"] >= LEAK.onset)]
    delay = f"alarm after {alarms[0] - LEAK.onset:.2f} s" if len(alarms) else "no alarm"
    tracking = [
        f"{label} {' / '.join(f'{error:.2f}' for error in _tracking(run, chain))} %"
        for label, run in chain.episodes.items()
    ]
    return {
        "Simulate": f"{len(chain.training)} test runs, {samples:,} samples of {len(SENSORS)} noisy sensors.",
        "Fit": f"Free-run error on a new run: {', '.join(errors)}.",
        "Track": f"After a minute of wear: {', '.join(factors)}.",
        "Diagnose": f"A LOX leak of {100 * LEAK.size:g} % at {LEAK.onset:g} s: {delay}. "
        + verdict(diagnosis),
        "Control": f"Error in p_cc / r_of after a turbine loses {-100 * TURBINE_LOSS.size:g} %: "
        f"{', '.join(tracking)}.",
    }


def _tracking(run: xr.Dataset, chain: Chain) -> list[float]:
    late = run.sel(time=slice(TURBINE_LOSS.onset, None))
    return [_percent(late[f"{name}_true"], late[f"{name}_ref"]) for name in chain.task.tracked]


def _report(chain: Chain, findings: dict[str, str]) -> Page:
    page, model = Page("lumen_id on its built-in engine"), chain.diagnoser.model
    page.text(
        "A surrogate is fitted to noisy test runs of an expander-bleed engine. It shares no equation with "
        f"the engine, and everything below comes from it. {STAND_IN}"
    )
    page.table(["Step", "Result"], list(findings.items()))
    with page.figure(
        "Each step on a run that the model has not seen.", 2, 2, row_height=2.4, share_x=False
    ) as axes:
        _draw_overview(axes, chain)

    page.heading("Fit: from the valve commands alone")
    unseen, prediction = chain.prediction
    page.text(
        f"The model has {model.order} states. In the training runs, {', '.join(FACTORS)} wandered and were "
        "logged. Here it runs freely for 30 s, and is compared with the engine's noise-free sensors."
    )
    with page.figure(
        "The model, and the engine dashed. Titles give the mean error.", 4, 2, row_height=1.5
    ) as axes:
        for axis, channel in zip(axes.flat, model.ports.outputs, strict=True):
            name = channel.name
            axis.plot(unseen["time"], prediction[name])
            axis.plot(unseen["time"], unseen[name], **_TRUTH)
            axis.set_title(f"{name}: {_percent(prediction[name], unseen[name]):.2f} %", loc="left")
            axis.set_ylabel(channel.unit)
        finish_grid(axes, axes.size)

    page.heading("Track: ageing that no sensor reads")
    page.text(
        "Both turbines weaken and the wall heats up under closed-loop control. A filter follows each factor."
    )
    with page.figure("Estimates with 95 % bands, and the truth dashed.", 1, 3, row_height=2.2) as axes:
        for number, axis in enumerate(axes.flat):
            _draw_factor(axis, chain, number)
            axis.set_title(_AGEING[number], loc="left")
        finish_grid(axes, axes.size)

    page.heading("Diagnose: a fault without a single example")
    page.text(
        f"The LOX pump starts to lose {100 * LEAK.size:g} % of its flow at {LEAK.onset:g} s. The alarm was "
        "calibrated on healthy runs, and the fault's name and size come from the model."
    )
    add_diagnosis(page, chain.diagnoser, chain.fault[1])

    page.heading("Control: through a fault")
    page.text(
        f"The fuel turbine loses {-100 * TURBINE_LOSS.size:g} % of its torque at {TURBINE_LOSS.onset:g} s, "
        "unannounced. Both controllers plan with the surrogate, and the adaptive one also follows the "
        "monitor. This is one episode: lumen-id evaluate compares many."
    )
    page.table(
        ["Controller", *(f"{name} error after the fault, %" for name in chain.task.tracked)],
        [
            [label, *(round(error, 2) for error in _tracking(run, chain))]
            for label, run in chain.episodes.items()
        ],
    )
    add_episode(page, chain.episodes, chain.task)

    page.heading("Next")
    page.table(
        ["In this folder, run", "To"], [(f"lumen-id {command}", aim) for aim, command in _NEXT.items()]
    )
    return page


def _draw_factor(axis: Any, chain: Chain, number: int) -> None:
    (worn, health), name = chain.ageing, _AGEING[number]
    mean, band, colour = health[name], BAND_95 * health[f"{name}_std"], f"C{number}"
    axis.fill_between(worn["time"], mean - band, mean + band, color=colour, alpha=0.25, linewidth=0)
    axis.plot(worn["time"], mean, color=colour, label=name)
    axis.plot(worn["time"], worn[name], **_TRUTH)
    axis.set_ylim(0.85, 1.12)


def _draw_overview(axes: np.ndarray, chain: Chain) -> None:
    fit, track, diagnose, control = axes.flat
    unseen, prediction = chain.prediction
    fit.plot(unseen["time"], prediction["p_cc"], label="surrogate, free run")
    fit.plot(unseen["time"], unseen["p_cc"], label="engine", **_TRUTH)
    fit.set_ylabel("chamber pressure, bar")
    for number in range(len(_AGEING)):
        _draw_factor(track, chain, number)
    track.set_ylabel("health factor (truth dashed)")
    leaking, diagnosis = chain.fault
    diagnose.plot(leaking["time"], 100 * diagnosis[LEAK.name], label="estimate")
    diagnose.plot(leaking["time"], 100 * leaking[LEAK.name], label="truth", **_TRUTH)
    names = " and ".join(finding["name"] for finding in json.loads(diagnosis.attrs["findings"])) or "unnamed"
    shade(diagnose, leaking["time"], diagnosis["alarm"] > 0, color=RED, alpha=0.1, label=f"alarm: {names}")
    diagnose.set_ylabel("LOX leak, % of flow")
    for colour, (label, run) in zip(("C1", "C0"), chain.episodes.items(), strict=True):
        control.plot(run["time"], run["r_of_true"], color=colour, label=label)
    control.plot(run["time"], run["r_of_ref"], label="set point", **_TRUTH)
    mark_onsets(control, [TURBINE_LOSS.onset])
    control.set_ylabel("mixture ratio")
    titles = ("Fit a surrogate", "Track ageing", "Diagnose a fault", "Control through a turbine fault")
    for axis, title in zip(axes.flat, titles, strict=True):
        axis.set_title(title, loc="left", fontweight="bold")
        axis.set_xlabel("time, s")
        axis.legend(fontsize=8)
