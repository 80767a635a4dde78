"""Fit a surrogate to a folder of logs, check it on a new run, and adapt it to a changed engine."""

import lumen_id
from lumen_id.datasets import write_table
from lumen_id.engine import case_logs, simulate

for number, run in enumerate(simulate("excitation", runs=8, seed=0)):
    write_table(run, f"logs/run_{number}.csv")

outputs = ["p_cc", "r_of"]
model = lumen_id.fit("logs", inputs=["u_tfv", "u_tov"], outputs=outputs, effort="quick")
model.save("model.nc")
adapted = lumen_id.adapt(model, case_logs(4, seed=3), effort="quick")

same = simulate("excitation", runs=1, seed=1, noise=0)[0]
changed = case_logs(4, seed=3, log_seed=1, noise=0)[0]
for label, fitted, run in (
    ("same engine", model, same),
    ("changed", model, changed),
    ("adapted", adapted, changed),
):
    errors = abs(lumen_id.predict(fitted, run)[outputs] / run[outputs] - 1).mean()
    print(f"{label}: " + ", ".join(f"{name} {float(errors[name]):.2%}" for name in outputs))
