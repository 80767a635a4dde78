"""Fit a surrogate of a heater, train a policy inside it, and run that policy on the heater itself."""

import numpy as np

import lumen_id
from lumen_id import control
from lumen_id.datasets import make_run

rng = np.random.default_rng(0)


class Heater:
    """A block that is heated through a lagging element, and that cools faster the hotter it is."""

    def __init__(self, efficiency: float = 1.0) -> None:
        self.efficiency, self.heat, self.rise = efficiency, 0.5, 50.0

    def read(self) -> float:
        return 20 + self.rise + rng.normal(0, 0.1)

    def apply(self, power: float) -> None:
        self.heat += 0.5 * (self.efficiency * power - self.heat)
        self.rise += 12 * self.heat - 0.1 * self.rise - 0.0004 * self.rise**2


powers, heater, temperatures = np.repeat(np.r_[0.5, rng.random(199)], 20), Heater(), []
for power in powers:
    temperatures.append(heater.read())
    heater.apply(power)
log = make_run(np.arange(len(powers)), {"power": powers, "temperature": temperatures})
model = lumen_id.fit(log, inputs=["power"], outputs=["temperature"], family="wiener", effort="quick", order=2)

# This is a short training, with an untuned PI. The defaults take minutes.
task = control.model_task(model, {"temperature": (50, 90)}, commands={"power": (0, 1)})
design = control.PolicyDesign(action="correction", bound=0.5)  # on top of the PI
gains = control.PI(model, task).gains
control.train_policy(model, task, steps=10_000, design=design, discount=0.9, gains=gains).save("policy.nc")

policy = control.load_policy("policy.nc")
for name, controller in {"policy": policy.controller(), "PI": policy.pi()}.items():
    heater, errors = Heater(efficiency=0.9), []
    controller.reset([0.5])
    for setpoint in np.repeat([70.0, 82.0, 58.0, 75.0], 60):
        heater.apply(controller.step([heater.read()], [setpoint])[0])
        errors.append(abs(20 + heater.rise - setpoint))
    print(f"{name}: mean error {np.mean(errors):.2f} K on a heater that has lost 10 % of its power")
