"""Each export, run by its own tool from rest. The tests use these too."""

import ctypes
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fmpy
import fmpy.validation
import numpy as np
import onnxruntime
from fmpy.simulation import instantiate_fmu

from lumen_id import export
from lumen_id.models import Model

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2"]
CORTEX_M = ["-mcpu=cortex-m7", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv5-d16"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "plant.h"
int main(void)
{
    double *state = malloc(plant_STATES * sizeof(double)), *inputs = malloc(plant_INPUTS * sizeof(double));
    double *outputs = malloc(plant_OUTPUTS * sizeof(double)), mark;
    plant_reset(state);
    while (fread(&mark, sizeof mark, 1, stdin) && fread(inputs, sizeof mark, plant_INPUTS, stdin) == plant_INPUTS) {
        plant_step(state, inputs, outputs);
        fwrite(outputs, sizeof mark, plant_OUTPUTS, stdout);
    }
    free(state), free(inputs), free(outputs);
    return plant_self_test();
}
"""
_OCTAVE = """
model = plant(); state = model.rest_state;
file = fopen('inputs.bin'); inputs = fread(file, [numel(model.nominal_inputs) + 1, Inf], 'double'); fclose(file);
outputs = zeros(numel(model.output_names), size(inputs, 2));
for k = 1:size(inputs, 2), [state, outputs(:, k)] = plant(state, inputs(2:end, k)); end
file = fopen('outputs.bin', 'w'); fwrite(file, outputs, 'double'); fclose(file);
"""


def tool(folder: Path, *command: str, given: bytes = b"") -> bytes:
    """What a program prints. It must succeed."""
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stderr.decode()}")
    return done.stdout


def octave(folder: Path, script: str) -> bytes:
    return tool(folder, "octave-cli", "--norc", "--quiet", "--no-history", "--eval", script)


def _marked(inputs: np.ndarray) -> bytes:
    """Each row after one more number, so that rows can be counted where there are no inputs."""
    return np.c_[np.zeros(len(inputs)), inputs].tobytes()


def run_c(model: Model, inputs: np.ndarray, folder: Path) -> np.ndarray:
    """With every warning as an error, under the sanitizers, and with the self-test at the end."""
    export(model, folder / "plant.c", to="c")
    (folder / "driver.c").write_text(_DRIVER)
    tool(folder, "gcc", *STRICT, *SANITIZERS, "plant.c", "driver.c", "-o", "driver", "-lm")
    return np.frombuffer(tool(folder, "./driver", given=_marked(inputs))).reshape(len(inputs), -1)


def c_strings(library: Path, symbol: str, count: int) -> list[str]:
    return [text.decode() for text in (ctypes.c_char_p * count).in_dll(ctypes.CDLL(str(library)), symbol)]


@contextmanager
def started_fmu(path: Path, start: float = 0.0) -> Iterator[Any]:
    """An instance in FMPy, ready for its first step."""
    folder = fmpy.extract(str(path), str(path.with_suffix(".unpacked")))
    instance = instantiate_fmu(folder, fmpy.read_model_description(folder))
    try:
        instance.setupExperiment(startTime=start)
        instance.enterInitializationMode()
        instance.exitInitializationMode()
        yield instance
    finally:
        instance.freeInstance()


def run_fmu(model: Model, inputs: np.ndarray, folder: Path) -> np.ndarray:
    path, count, dt = export(model, folder / "plant.fmu", to="fmu"), inputs.shape[1], model.ports.dt
    if problems := fmpy.validation.validate_fmu(str(path)):
        raise RuntimeError(problems)
    outputs = []
    with started_fmu(path) as instance:
        for k, row in enumerate(inputs.tolist()):
            instance.setReal(range(count), row)
            outputs.append(instance.getReal(range(count, count + len(model.ports.outputs))))
            instance.doStep(k * dt, dt)
    return np.array(outputs)


def run_onnx(model: Model, inputs: np.ndarray, folder: Path, float32: bool = False) -> np.ndarray:
    export(model, folder / "plant.onnx", to="onnx", float32=float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "plant.onnx", options, ["CPUExecutionProvider"])
    dtype, outputs = np.float32 if float32 else np.float64, []
    state = model.rest_state()[None].astype(dtype)
    for row in inputs.astype(dtype):
        state, measured = session.run(["next_state", "outputs"], {"state": state, "inputs": row[None]})
        outputs.append(measured[0])
    return np.array(outputs)


def run_matlab(model: Model, inputs: np.ndarray, folder: Path) -> np.ndarray:
    export(model, folder / "plant.m", to="matlab")
    (folder / "inputs.bin").write_bytes(_marked(inputs))
    octave(folder, _OCTAVE)
    return np.fromfile(folder / "outputs.bin").reshape(len(inputs), -1)
