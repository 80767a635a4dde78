"""Each family's exports beside `simulate`, and the size and speed of its C."""

import os
import re
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._table import Table
from benchmarks.models import _exported
from benchmarks.models._exported import CORTEX_M, STRICT, tool
from lumen_id import fit, read
from lumen_id._families import learned_families
from lumen_id.models import Channels, Model, Network
from lumen_id.models._families._network import Weights

STEPS = 10_000
CHANNELS: dict[str, Any] = {"inputs": ["u_tfv", "u_tov"], "outputs": ["p_cc", "r_of"]}
_TIMER = """
#include <stdio.h>
#include <time.h>
#include "plant.h"
int main(void)
{
    static double state[plant_STATES], inputs[plant_INPUTS], outputs[plant_OUTPUTS];
    plant_reset(state);
    for (int i = 0; i < plant_INPUTS; i++) inputs[i] = plant_nominal_inputs[i];
    const clock_t start = clock();
    for (int k = 0; k < 300000; k++) inputs[0] += k % 2 ? 0.01 : -0.01, plant_step(state, inputs, outputs);
    return printf("%g", (double)(clock() - start) / CLOCKS_PER_SEC / 300000) < 0;
}
"""
_PYFMI = """
import numpy, pyfmi
fmu, inputs, outputs = pyfmi.load_fmu("plant.fmu"), numpy.load("inputs.npy"), []
dt, count = fmu.get_default_experiment_step(), len(fmu.get_model_variables())
fmu.initialize()
for k, row in enumerate(inputs):
    fmu.set_real(numpy.arange(len(row)), row)
    outputs.append(fmu.get_real(numpy.arange(len(row), count)))
    assert fmu.do_step(k * dt, dt) == 0
numpy.save("outputs.npy", outputs)
"""


def _run_pyfmi(model: Model, inputs: np.ndarray, folder: Path) -> np.ndarray:
    np.save(folder / "inputs.npy", inputs)
    tool(folder, os.environ.get("PYFMI_PYTHON", "python"), "-c", _PYFMI)
    return np.load(folder / "outputs.npy")


RUNNERS = {
    "C": _exported.run_c,
    "FMU, FMPy": _exported.run_fmu,
    "FMU, PyFMI": _run_pyfmi,
    "Octave": _exported.run_matlab,
    "ONNX": _exported.run_onnx,
    "ONNX, float32": partial(_exported.run_onnx, float32=True),
}


def _long_delays(like: Model) -> Model:
    """40 states, of which one integrates, and 100 samples of dead time in each command."""
    late = Channels(replace(channel, delay=100) for channel in like.ports.commands)
    random, n, m, p = np.random.default_rng(0), 40, len(late), len(like.ports.outputs)
    basis = np.linalg.qr(random.normal(size=(n, n)))[0]
    f = np.c_[basis * np.linspace(0.2, 1, n) @ basis.T, 0.01 * random.normal(size=(n, m)), np.zeros(n)]
    h, none = 0.1 * random.normal(size=(p, n + m + 1)), np.zeros((0, n + m + 1))
    return Network(
        replace(like.ports, commands=late), Weights(f, np.zeros((n, 0)), none, h, np.zeros((p, 0)), none)
    )


def _costs(model: Model, inputs: np.ndarray, folder: Path) -> list[object]:
    sections = ["-ffunction-sections", "-fdata-sections", "-fstack-usage"]
    tool(folder, "arm-none-eabi-gcc", *STRICT, *CORTEX_M, *sections, "-c", "plant.c")
    sizes = re.findall(
        r"(?m)^\.(?:text|rodata)(\S*)\s+(\d+)", tool(folder, "arm-none-eabi-size", "-A", "plant.o").decode()
    )
    flash = sum(int(size) for name, size in sizes if "test" not in name)
    frames = [line.split("\t") for line in (folder / "plant.su").read_text().splitlines()]
    stack = sum(int(size) for name, size, _ in frames if "test" not in name)
    (folder / "timer.c").write_text(_TIMER)
    tool(folder, "gcc", *STRICT, "plant.c", "timer.c", "-o", "timer", "-lm")
    own, start, begun = (
        min(float(tool(folder, "./timer")) for _ in range(3)),
        model.rest_state(),
        time.process_time(),
    )
    for _ in range(30):
        model.simulate(inputs, start)
    usual = (time.process_time() - begun) / (30 * len(inputs))
    return [model.order, f"{flash:,}", f"{8 * len(start):,}", f"{stack:,}", 1e6 * own, 1e6 * usual]


def run(data: Path) -> list[Table]:
    logs = read(data / "outside-engine/excitation/train")
    models = {family: fit(logs, **CHANNELS, family=family, effort="quick") for family in learned_families()}
    models["linear, 40 states, long dead times"] = _long_delays(models["linear"])
    commands = np.concatenate([run[CHANNELS["inputs"]].to_dataarray().T for run in logs])
    inputs, errors, costs = np.resize(commands, (STEPS, commands.shape[1])), [], []
    for name, model in models.items():
        expected = model.simulate(inputs, model.rest_state())
        with tempfile.TemporaryDirectory() as folder:
            found = [runner(model, inputs, Path(folder)) for runner in RUNNERS.values()]
            errors.append([name, *(f"{np.abs(outputs - expected).max():.0e}" for outputs in found)])
            costs.append([name, *_costs(model, inputs, Path(folder))])
    return [
        Table(
            "Agreement with simulate",
            f"The largest difference over {STEPS:,} steps, in the outputs' own units (p_cc is about 45 bar), for "
            "quick fits of the outside engine. The last model is made up: it integrates, and its commands act 100 "
            "samples late. The C is compiled with `-Wall -Wextra -pedantic -Werror`, and runs under the address and "
            "undefined-behaviour sanitizers. Each FMU passes FMPy's validation. The variable `PYFMI_PYTHON` names "
            "an interpreter that has PyFMI.",
            ["Family", *RUNNERS],
            errors,
        ),
        Table(
            "Size and speed of the C",
            "Bytes for a Cortex-M7 with `arm-none-eabi-gcc -O2`, without the self-test and libm. Times are processor "
            "time for a step on this computer with `gcc -O2`, beside the vectorised kernel of `simulate`.",
            ["Family", "Order", "Flash", "State", "Stack", "C (µs)", "simulate (µs)"],
            costs,
        ),
    ]
