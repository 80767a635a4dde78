"""Fit a model of a tank with a late valve, and hold the tank's level with do-mpc."""

import warnings

import casadi
import numpy as np

import lumen_id
from lumen_id.datasets import make_run
from lumen_id.models import to_casadi

with warnings.catch_warnings(action="ignore"):  # do-mpc lists its optional parts when it is imported.
    import do_mpc

warnings.filterwarnings("ignore", category=FutureWarning, module="casadi")  # About how do-mpc calls it.

DT = 1.0
random = np.random.default_rng(0)


class Tank:
    """It drains with the root of its level. The valve acts three samples late."""

    def __init__(self, valve: float) -> None:
        self.level, self.pipe = (2 * valve) ** 2, [valve] * 3

    def read(self) -> float:
        return self.level + random.normal(0, 0.005)

    def step(self, valve: float) -> None:
        self.pipe.append(valve)
        self.level += DT * (0.4 * self.pipe.pop(0) - 0.2 * np.sqrt(self.level))


valves = np.repeat(random.uniform(0.2, 0.9, 100), 15)
tank, levels = Tank(valves[0]), []
for valve in valves:
    levels.append(tank.read())
    tank.step(valve)
log = make_run(DT * np.arange(len(valves)), {"valve": valves, "level": levels}, units={"level": "m"})
model = lumen_id.fit(log, inputs=["valve"], outputs=["level"], effort="quick")

# The CasADi function holds the dead time in its state, so do-mpc needs to know nothing of it.
step, start = to_casadi(model), model.rest_state([0.4])
plant = do_mpc.model.Model("discrete")
state = plant.set_variable("_x", "state", (len(start), 1))
command = plant.set_variable("_u", "valve")
target = plant.set_variable("_tvp", "target")
next_state, level = step(state, command)
plant.set_rhs("state", next_state)
plant.set_expression("miss", level - target)
plant.setup()

mpc = do_mpc.controller.MPC(plant)
mpc.settings.n_horizon, mpc.settings.t_step = 20, DT
mpc.settings.supress_ipopt_output()
mpc.set_objective(lterm=plant.aux["miss"] ** 2, mterm=casadi.DM(0))
mpc.set_rterm(valve=0.3)
mpc.bounds["lower", "_u", "valve"], mpc.bounds["upper", "_u", "valve"] = 0.2, 0.9
targets = mpc.get_tvp_template()
mpc.set_tvp_fun(lambda time: targets)
mpc.setup()
mpc.x0, mpc.u0 = start, np.array([0.4])
mpc.set_initial_guess()

# The model runs beside the tank. What the two differ by shifts the target, which removes any lasting error.
tank, estimate, offset = Tank(0.4), start, 0.0
for wanted in (1.8, 1.0):
    for _ in range(40):
        targets["_tvp", :, "target"] = wanted - offset
        valve = mpc.make_step(estimate).item()
        estimate, expected = model.step(estimate, [valve])
        offset += 0.2 * (tank.read() - expected[0] - offset)
        tank.step(valve)
    print(f"Wanted {wanted:.2f} m, reached {tank.level:.3f} m.")
    assert abs(tank.level - wanted) < 0.03
