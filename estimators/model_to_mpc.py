"""Fit a linear model to engine logs, give it to an MPC, and compare that with a PI on a worn engine."""

from lumen_id import fit
from lumen_id.control import PI, Mpc, MpcSettings, run_episode
from lumen_id.engine import make_env, simulate
from lumen_id.evaluation import episode_metrics

env = make_env(case=5, envelope="public")
task = env.task

# The model needs the tracked outputs, and every output whose limit the MPC is to keep.
outputs = ["p_cc", "r_of", "t_turbine", "p_rc", "n_otp", "n_ftp"]
logs = simulate("excitation", runs=3, envelope="public")
model = fit(logs, inputs=task.command_names, outputs=outputs, family="linear", auxiliary=[], effort="quick")

controllers = {
    "PI, rule of thumb": PI(model, task),
    "MPC": Mpc(model, task, settings=MpcSettings(rate=2.5)),
}
for name, controller in controllers.items():
    figures = episode_metrics(run_episode(env, controller, seed=4), task)
    print(
        f"{name}: p_cc {figures['mape_p_cc']:.2f} %, r_of {figures['mape_r_of']:.2f} %, "
        f"valve travel {figures['valve_travel']:.1f}, {figures['violation_s']:.2f} s over a limit"
    )
