"""The monitor behind the sample-by-sample class of the DX 2025 competition's LiU-ICE track.

For an entry, derive the class from the starter kit's `DiagnosisSystemClass`, and fit on its data.
"""

import numpy as np
import pandas as pd

from lumen_id.diagnosis import Monitor, fit_diagnoser, load_diagnoser

# The competition's faults in its order, by the names that the monitor gives them. Its fifth is "any other".
FAULTS = ["sensor_Intercooler_pressure", "sensor_intake_manifold_pressure", "sensor_air_mass_flow", "f_iml"]


class DiagnosisSystem:
    def Initialize(self) -> None:
        self.monitor = Monitor(load_diagnoser("diagnoser.nc"))
        ports = self.monitor.model.ports
        self.commands, self.sensors = ports.commands.names, ports.outputs.names
        self.slots = [FAULTS.index(name) if name in FAULTS else len(FAULTS) for name in self.monitor.labels]
        # Loading compiled code takes longer than a sample may.
        self.monitor.step(ports.commands.array("nominal"), ports.outputs.array("nominal"))
        self.monitor.reset()

    def Input(self, sample: pd.DataFrame) -> tuple[list[int], np.ndarray]:
        context = self.monitor.step(sample[self.commands].to_numpy()[0], sample[self.sensors].to_numpy()[0])
        isolation = np.bincount(self.slots, context.probabilities * context.alarm)
        return [int(context.alarm)], isolation[None]


def drive_cycle(seed: int, samples: int) -> pd.DataFrame:
    """A stand-in for the competition's data."""
    rng = np.random.default_rng(seed)
    load = np.convolve(rng.normal(0, 0.03, samples + 99), 0.95 ** np.arange(100), "valid")
    levels = {
        "Intercooler_pressure": 120e3 * (1 + 0.5 * load),
        "intake_manifold_pressure": 80e3 * (1 + load),
        "air_mass_flow": 0.02 * (1 + 1.5 * load),
        "engine_speed": 200 * (1 + load),
    }
    noisy = {name: level * rng.normal(1, 0.005, samples) for name, level in levels.items()}
    return pd.DataFrame({"time": 0.05 * np.arange(samples), **noisy})


fit_diagnoser(drive_cycle(0, 4000)).save("diagnoser.nc")
test = drive_cycle(1, 600)
test.loc[300:, "intake_manifold_pressure"] *= 0.9

system = DiagnosisSystem()
system.Initialize()
answers = [system.Input(test.iloc[[k]]) for k in range(len(test))]
detected = np.array([detection[0] for detection, _ in answers])
print(f"False alarms {detected[:300].mean():.1%}, detected {detected[300:].mean():.1%}")
print("Last isolation:", answers[-1][1].round(3))
