"""What the demo computes: a surrogate of the built-in engine, and three uses of it."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import call
from typing import Any

import xarray as xr

from lumen_id import control, diagnosis, engine, estimators, fitting, models
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Runs
from lumen_id.fitting.internal import predict_run
from lumen_id.reports._demo_rehearsal import rehearse_control, rehearse_diagnosis

ENVELOPE = "public"
SENSORS = ("p_cc", "r_of", "m_lox", "m_lng", "t_turbine", "p_rc", "n_otp", "n_ftp")
FACTORS = ("eta_ft", "eta_ot", "wall_heat", "leak_lox")
LEAK = control.Fault("leak_lox", 0.08, onset=12.0)
WEAR = tuple(
    control.Fault(name, size, ramp=60.0) for name, size in zip(FACTORS, (-0.11, -0.05, 0.06), strict=False)
)
TURBINE_LOSS = control.Fault("eta_ft", -0.15, onset=12.0)
_THROTTLE = control.Profile((0, 5, 5, 20, 24), ((40, 3.3), (40, 3.3), (43, 3.5), (43, 3.5), (38, 3.3)))
_ALONE = Workers(1)


@dataclass(frozen=True, kw_only=True)
class Chain:
    """Each pair holds a run that the model has not seen, and what was made of it."""

    training: Runs
    diagnoser: "diagnosis.Diagnoser"
    prediction: tuple[xr.Dataset, xr.Dataset]
    ageing: tuple[xr.Dataset, xr.Dataset]
    fault: tuple[xr.Dataset, xr.Dataset]
    task: control.Task
    episodes: dict[str, xr.Dataset]


def run_chain(workers: Workers) -> Chain:
    """Simulate, fit, track, diagnose and control."""
    log.info(
        "1/5 Simulating test runs, and fitting a surrogate. The first run also compiles, for about a minute."
    )
    rehearsals = [rehearse_diagnosis, rehearse_control] if workers.count > 1 else []
    tasks: list[Callable[[], Any]] = [_identify, *rehearsals]
    (training, model), *_ = workers.map(call, tasks)
    log.info("2/5 Predicting a new run")
    unseen = _simulate("excitation", seed=1, duration=30, noise=0)[0]
    prediction = predict_run(model, unseen)
    log.info("3/5 Tracking ageing")
    worn = _simulate(case=2, seed=2, duration=60, ageing=WEAR)[0]
    health = estimators.track(model, worn)
    log.info("4/5 Calibrating an alarm, and diagnosing a fault")
    diagnoser = diagnosis.fit_diagnoser(_simulate(case=2, runs=9, seed=100), model=model, workers=_ALONE)
    leaking = _simulate(case=2, seed=3, faults=[LEAK])[0]
    verdicts = diagnosis.diagnose(diagnoser, leaking)
    log.info("5/5 Controlling the engine through a fault")
    env = engine.make_env(7, envelope=ENVELOPE, references=_THROTTLE, faults=[TURBINE_LOSS])
    settings = control.MpcSettings(horizon=0.8, move_weight=0.14, rate=2.5, weights={"r_of": 0.4})
    controllers = {
        "fixed MPC": control.Mpc(model, env.task, settings=settings),
        "adaptive MPC": control.AdaptiveMpc(diagnoser, env.task, settings=settings),
    }
    return Chain(
        training=training,
        diagnoser=diagnoser,
        prediction=(unseen, prediction),
        ageing=(worn, health),
        fault=(leaking, verdicts),
        task=env.task,
        episodes={name: control.run_episode(env, own, seed=4) for name, own in controllers.items()},
    )


def _simulate(campaign: str | None = None, **options: Any) -> Runs:
    return engine.simulate(campaign, envelope=ENVELOPE, workers=_ALONE, **options)


def _identify() -> tuple[Runs, "models.Model"]:
    runs = _simulate("health", runs=16, duration=30, health=FACTORS)
    ports = engine.case_scenario(2, envelope=ENVELOPE).ports
    channels = (*ports.commands, *(channel for channel in ports.outputs if channel.name in SENSORS))
    model = fitting.fit(
        runs,
        inputs=ports.commands.names,
        outputs=SENSORS,
        health=FACTORS,
        delays={channel.name: channel.delay * ports.dt for channel in channels},
        feedback=False,
        effort="quick",
        workers=_ALONE,
    )
    return runs, model
