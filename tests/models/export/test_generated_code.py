"""C, the FMU, ONNX and MATLAB, each run by its own tool."""

import json
import shutil
import zipfile
from dataclasses import replace
from functools import partial

import fmpy
import numpy as np
import onnx
import pytest
from fmpy.fmi1 import FMICallException

from benchmarks.models import _exported
from benchmarks.models._exported import CORTEX_M, STRICT, c_strings, octave, started_fmu, tool
from lumen_id import LumenError, export
from lumen_id.cli import main
from lumen_id.engine import Engine
from lumen_id.models import Channels, Network
from lumen_id.models._families._network import Weights
from tests.models.export.examples import FAMILIES, PORTS, build, excitation


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


TARGETS = [
    pytest.param(_exported.run_c, id="c", marks=needs("gcc")),
    pytest.param(_exported.run_fmu, id="fmu", marks=needs("gcc")),
    pytest.param(_exported.run_onnx, id="onnx"),
    pytest.param(_exported.run_matlab, id="matlab", marks=needs("octave-cli")),
]
NAMES = ["*/ x", 'a"b', "<y>", "end", "Δp"]
UNITS = ["??/", "'\\", "a\nb", "%{ $name @", "°C"]


def linear(poles, *, commands=PORTS.commands, health=PORTS.health, outputs=PORTS.outputs):
    ports = replace(PORTS, commands=Channels(commands), health=Channels(health), outputs=Channels(outputs))
    n, m, p, random = len(poles), len(ports.inputs), len(outputs), np.random.default_rng(0)
    f, h = np.c_[np.diag(poles), 0.1 * random.normal(size=(n, m + 1))], random.normal(size=(p, n + m + 1))
    no_units = np.zeros((0, n + m + 1))
    return Network(ports, Weights(f, np.zeros((n, 0)), no_units, h, np.zeros((p, 0)), no_units))


class Unusual(Network):
    """Its step uses the operations that no built-in family does. They cancel."""

    def portable_step(self):
        own, constants = super().portable_step()

        def step(constants, z, join):
            twos = constants["y0"] + 0 * z[:, :1]
            z = -z * (2**twos / twos**2) * (1 - twos)[:, np.array([-1])]
            return own(constants, join([z[:, :0], z[:, :2], z[:, 2:]]), join)

        return step, constants | {"y0": np.full((1, 7), 2.0)}


def delayed(channels, samples):
    return [replace(channel, delay=samples) for channel in channels]


MODELS = {family: partial(build, family) for family in FAMILIES} | {
    "integrator": lambda: linear([1.0, *np.linspace(0.1, 0.99, 39)], commands=delayed(PORTS.commands, 100)),
    "unstable": lambda: linear([1.1, 0.5]),
    "no-inputs": lambda: linear([0.5], commands=[], health=[], outputs=delayed(PORTS.outputs[:1], 0)),
    "static": lambda: linear([], commands=delayed(PORTS.commands, 0), outputs=delayed(PORTS.outputs, 0)),
    "unusual": lambda: Unusual(PORTS, build("neural").weights),
}


def awkwardly_named():
    channels = [
        replace(channel, name=name, unit=unit)
        for channel, name, unit in zip((*PORTS.inputs, *PORTS.outputs), NAMES, UNITS, strict=True)
    ]
    model = linear([0.5], commands=channels[:2], health=channels[2:3], outputs=channels[3:])
    return model.replace(summary={"problems": ["It is */ poor\nfor <y>. \\"]})


@pytest.mark.parametrize("run", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_an_export_follows_simulate(name, run, tmp_path):
    model = MODELS[name]()
    inputs = excitation(0, 300)[:, : len(model.ports.inputs)]
    state, expected = model.rest_state(), []
    for row in inputs:
        state, outputs = model.step(state, row)
        expected.append(outputs)
    np.testing.assert_allclose(run(model, inputs, tmp_path), expected, rtol=1e-11, atol=1e-10)


def test_onnx_is_valid_describes_itself_and_has_single_precision(tmp_path):
    model, inputs = build("neural"), excitation(0, 100)
    found = _exported.run_onnx(model, inputs, tmp_path, float32=True)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, model.simulate(inputs, model.rest_state()), rtol=1e-5, atol=1e-5)
    written = onnx.load(tmp_path / "plant.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert json.loads(written.metadata_props[0].value) == json.loads(
        (tmp_path / "plant.onnx.json").read_text()
    )


@needs("gcc")
def test_the_self_test_notices_a_changed_weight(tmp_path):
    export(MODELS["integrator"](), source := tmp_path / "my-plant.c", to="c")
    command = ["gcc", *STRICT, "-Dmy_plant_SELF_TEST_MAIN", "my-plant.c", "-o", "test", "-lm"]
    tool(tmp_path, *command)
    tool(tmp_path, "./test")
    source.write_text(source.read_text().replace("    1.0, ", "    1.000001, ", 1))
    tool(tmp_path, *command)
    with pytest.raises(RuntimeError, match="ended with 1"):
        tool(tmp_path, "./test")


@needs("arm-none-eabi-gcc")
def test_c_compiles_for_a_cortex_m_and_needs_no_library(tmp_path):
    export(build("neural"), tmp_path / "plant.c", to="c")
    tool(tmp_path, "arm-none-eabi-gcc", *STRICT, *CORTEX_M, "-ffreestanding", "-c", "plant.c")
    needed = tool(tmp_path, "arm-none-eabi-nm", "--undefined-only", "plant.o").decode().split()[1::2]
    assert set(needed) == {"sqrt", "fabs"}


@needs("gcc")
def test_names_stay_text_in_c_and_the_fmu(tmp_path):
    model = awkwardly_named()
    header = export(model, tmp_path / "plant.c", to="c").read_text("utf-8")
    assert all(name in header for name in [*NAMES, "°C", "poor"])
    tool(tmp_path, "gcc", *STRICT, "-shared", "-fPIC", "plant.c", "-o", "plant.so")
    for field, expected in ("names", NAMES), ("units", UNITS):
        read = partial(c_strings, tmp_path / "plant.so")
        assert read(f"plant_input_{field}", 3) + read(f"plant_output_{field}", 2) == expected
    _exported.run_fmu(model, excitation(0), tmp_path)
    variables = fmpy.read_model_description(tmp_path / "plant.fmu").modelVariables
    assert [variable.name for variable in variables] == NAMES
    assert [(v.unit, v.start) for v in variables[::4]] == [("??/", "0.4"), ("°C", None)]


@needs("octave-cli")
def test_matlab_has_the_names_and_the_linearisation(tmp_path):
    model = awkwardly_named()
    export(model, tmp_path / "plant.m", to="matlab")
    found = json.loads(octave(tmp_path, "disp(jsonencode(plant()))"))
    assert found["input_names"] + found["output_names"] == NAMES
    assert found["input_units"] + found["output_units"] == UNITS
    for name, matrix in vars(model.linearize()).items():
        np.testing.assert_allclose(found[name.upper()], matrix, atol=1e-13)
    with pytest.raises(RuntimeError, match="Start from rest_state"):
        octave(tmp_path, "plant(1, [1 2 3])")


@pytest.fixture(scope="module")
def fmu(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    return export(build("neural"), tmp_path_factory.mktemp("fmu") / "plant.fmu", to="fmu")


@pytest.mark.parametrize("steps", [[3.0], [0.25] * 12, [0.7, 1.9, 0.4]])
def test_the_fmu_takes_any_communication_step(fmu, steps):
    model, inputs, time = build("neural"), excitation(0), 100.0
    expected = model.simulate(np.repeat(inputs, 3, axis=0), model.rest_state())
    with started_fmu(fmu, start=time) as instance:
        for k, row in enumerate(inputs):
            instance.setReal([0, 1, 2], row)
            begun = time
            for samples in steps:
                present = 3 * k + int((time - begun) / PORTS.dt + 1e-6)
                np.testing.assert_allclose(instance.getReal([3, 4]), expected[present], atol=1e-11)
                instance.doStep(time, samples * PORTS.dt)
                time += samples * PORTS.dt


def test_the_fmu_restores_a_state_and_refuses_what_the_standard_forbids(fmu):
    with started_fmu(fmu) as instance:
        instance.setReal([0, 1], [0.5, 1.0])
        instance.doStep(0.0, 0.12)
        state = instance.getFMUstate()
        copy = instance.deSerializeFMUstate(instance.serializeFMUstate(state))
        instance.doStep(0.12, 0.5)
        expected = instance.getReal([3, 4])
        mistakes = (
            lambda: instance.doStep(0.62, 0.0),
            lambda: instance.doStep(0.0, 0.05),
            lambda: instance.setReal([3], [1.0]),
            lambda: instance.setReal([0], [np.nan]),
            lambda: instance.getReal([5]),
            instance.enterInitializationMode,
        )
        for mistake, saved in zip(mistakes, [state, copy] * 3, strict=True):
            with pytest.raises(FMICallException):
                mistake()
            instance.setFMUstate(saved)
            instance.doStep(0.12, 0.5)
            assert instance.getReal([3, 4]) == expected
        for saved in state, copy:
            instance.freeFMUstate(saved)


def test_the_fmu_declares_its_feedthrough_and_its_sources_compile(fmu, tmp_path):
    description = fmpy.read_model_description(fmu)
    assert [[v.name for v in output.dependencies] for output in description.outputs] == [[], ["u_b", "eta"]]
    zipfile.ZipFile(fmu).extractall(tmp_path)
    headers = f"-I{fmpy.__path__[0]}/c-code"
    tool(tmp_path / "sources", "gcc", *STRICT, headers, "-c", "plant.c", "plant_fmi.c")


def test_without_a_compiler_the_message_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    build("narx").save("model.nc")
    assert main(["export", "model.nc", "--to", "fmu", "--out", "plant.fmu"]) == 1
    assert "Install gcc" in capsys.readouterr().err
    assert main(["export", "model.nc", "--to", "fmu", "--out", "plant.fmu", "--source-only"]) == 0
    assert fmpy.supported_platforms("plant.fmu") == ["c-code"]


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("plant.h", {"to": "c"}, "must end in .c"),
        ('a"b.c', {"to": "c"}, "names its C functions"),
        ("end.m", {"to": "matlab"}, "MATLAB does not allow"),
        ("my-plant.m", {"to": "matlab"}, "MATLAB does not allow"),
        ("plant.c", {"to": "c", "float32": True}, "for the target onnx only"),
    ],
)
def test_a_wrong_request_writes_nothing(file, options, message, tmp_path):
    with pytest.raises(LumenError, match=message):
        export(build("linear"), tmp_path / file, **options)
    with pytest.raises(LumenError, match="its equations are code"):
        export(Engine(), tmp_path / "engine.c", to="c")
    assert not list(tmp_path.iterdir())
