"""What our policies may know of the engine: 30,000 steps of its logs."""

from lumen_id._workers import Workers
from lumen_id.control import Mpc, MpcSettings, run_episode
from lumen_id.diagnosis import Diagnoser, fit_diagnoser
from lumen_id.engine import HEALTH, case_scenario, make_env, simulate
from lumen_id.fitting import fit
from lumen_id.models import Model

HEALTH_RUNS, SERVICE_RUNS, RUN_STEPS = 40, 10, 600
STEPS = (HEALTH_RUNS + SERVICE_RUNS) * RUN_STEPS
_FIRST_SEED = 10**6  # far from those that are reported


def fit_surrogate(seed: int, workers: Workers | None = None) -> Model:
    """From the health campaign, with the nominal dead times declared."""
    scenario = case_scenario(2)
    commands, sensors, dt = scenario.ports.commands, scenario.sensors, scenario.ports.dt
    runs = simulate(
        "health", runs=HEALTH_RUNS, duration=RUN_STEPS * dt, seed=_FIRST_SEED + seed, workers=workers
    )
    return fit(
        runs,
        inputs=commands.names,
        outputs=sensors.names,
        health=HEALTH,
        delays={channel.name: channel.delay * dt for channel in (*commands, *sensors)},
        feedback=False,
        seed=seed,
        workers=workers,
    )


def calibrate(model: Model, seed: int, workers: Workers | None = None) -> Diagnoser:
    """A diagnoser from closed-loop runs of case 3."""
    env, first = make_env(3, duration=RUN_STEPS * model.ports.dt), _FIRST_SEED + SERVICE_RUNS * seed
    controller = Mpc(model, env.task, settings=MpcSettings(horizon=1.2, move_weight=0.1, rate=2.5))
    runs = [run_episode(env, controller, seed=first + number) for number in range(SERVICE_RUNS)]
    return fit_diagnoser(runs, model=model, seed=seed, workers=workers)
