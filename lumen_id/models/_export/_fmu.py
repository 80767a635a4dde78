"""A model as an FMI 2.0 co-simulation FMU, around its C."""

import hashlib
import io
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
import zipfile
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from lumen_id._errors import LumenError, import_extra
from lumen_id.models._export._c import c_name, c_sources, filled
from lumen_id.models._export._card import busy_point, distinct, facts_of, one_line, problems
from lumen_id.models._model import Model

_DEFAULT_STEPS = 200  # of the experiment that an importer proposes
_NO_COMPILER = (
    "Install gcc or clang (Debian: apt install gcc; macOS: xcode-select --install; Windows: MinGW-w64), or "
    "name one in the variable CC. With --source-only the FMU has no binary, and needs none."
)


def fmu_file(model: Model, stem: str, *, binary: bool) -> bytes:
    """The FMU, with its sources and, if ``binary``, a library for this platform."""
    name = c_name(stem)
    source, header = c_sources(model, name)
    guid = f"{{{uuid.UUID(bytes=hashlib.sha256((source + header).encode()).digest()[:16])}}}"
    sources = {f"{name}.c": source, f"{name}.h": header}
    sources[f"{name}_fmi.c"] = filled("fmi.c.in", name=name, guid=guid)
    files = {"modelDescription.xml": _description(model, name, guid)}
    files |= {f"sources/{file}": text.encode() for file, text in sources.items()}
    if binary:
        files |= compiled(name, sources)
    with io.BytesIO() as content:
        with zipfile.ZipFile(content, "w") as archive:
            for file, data in files.items():
                entry = zipfile.ZipInfo(file)  # without a date, so that the same model gives the same bytes
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
        return content.getvalue()


def compiled(name: str, sources: dict[str, str]) -> dict[str, bytes]:
    """The shared library for this platform, by its path in the FMU. FMPy has the standard's headers."""
    fmpy = import_extra("fmpy", "export")
    compiler = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    compiler = compiler or [found for found in ("cc", "gcc", "clang") if shutil.which(found)][:1]
    if not compiler or not shutil.which(compiler[0]):
        raise LumenError(f"An FMU needs a C compiler, and none was found. {_NO_COMPILER}")
    library = name + fmpy.sharedLibraryExtension
    options = [
        "-std=c99",
        "-O2",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-DFMI2_OVERRIDE_FUNCTION_PREFIX",
    ]
    options += ["-I", str(Path(str(fmpy.__file__)).with_name("c-code")), "-o", library]
    with tempfile.TemporaryDirectory() as folder:
        for file, text in sources.items():
            Path(folder, file).write_text(text, "utf-8")
        command = [*compiler, *options, *(file for file in sources if file.endswith(".c")), "-lm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise LumenError(f"{compiler[0]} could not build the FMU: {done.stderr[-600:]}\n{_NO_COMPILER}")
        return {f"binaries/{fmpy.platform}/{library}": Path(folder, library).read_bytes()}


def _description(model: Model, name: str, guid: str) -> bytes:
    ports, channels = model.ports, (*model.ports.inputs, *model.ports.outputs)
    about = [f"A {model.family} model of order {model.order}, sampled every {ports.dt:g} s."]
    root = Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=name,
        guid=guid,
        description=one_line(" Problem: ".join(about + problems(model))),
        generationTool="lumen_id",
        variableNamingConvention="flat",
    )
    abilities = ("canHandleVariableCommunicationStepSize", "canGetAndSetFMUstate", "canSerializeFMUstate")
    simulation = SubElement(root, "CoSimulation", dict.fromkeys(abilities, "true"), modelIdentifier=name)
    sources = SubElement(simulation, "SourceFiles")
    for file in (f"{name}.c", f"{name}_fmi.c"):
        SubElement(sources, "File", name=file)
    if units := dict.fromkeys(one_line(channel.unit) for channel in channels if channel.unit):
        definitions = SubElement(root, "UnitDefinitions")
        for unit in units:
            SubElement(definitions, "Unit", name=unit)
    SubElement(SubElement(root, "LogCategories"), "Category", name="logStatusError")
    times = {"startTime": 0, "stopTime": _DEFAULT_STEPS * ports.dt, "stepSize": ports.dt}
    SubElement(root, "DefaultExperiment", {key: repr(float(value)) for key, value in times.items()})
    variables, names = SubElement(root, "ModelVariables"), distinct(one_line(c.name) for c in channels)
    for reference, (channel, own_name) in enumerate(zip(channels, names, strict=True)):
        is_input = reference < len(ports.inputs)
        variable = SubElement(
            variables,
            "ScalarVariable",
            name=own_name,
            valueReference=str(reference),
            description=facts_of(model, channel),
            causality="input" if is_input else "output",
        )
        attributes = {"unit": one_line(channel.unit), "start": repr(float(channel.nominal)) * is_input}
        SubElement(variable, "Real", {key: value for key, value in attributes.items() if value})
    structure, feedthrough = SubElement(root, "ModelStructure"), _feedthrough(model)
    for section in ("Outputs", "InitialUnknowns"):
        unknowns = SubElement(structure, section)
        for index, direct in enumerate(feedthrough, len(ports.inputs) + 1):
            dependencies = " ".join(str(i + 1) for i in np.flatnonzero(direct))
            SubElement(unknowns, "Unknown", index=str(index), dependencies=dependencies)
    indent(root)
    return tostring(root, "UTF-8", xml_declaration=True)


def _feedthrough(model: Model) -> np.ndarray:
    """Whether each output (row) depends on each input of the same sample. An importer orders a loop by it."""
    state, (inputs, others) = busy_point(model, 2)
    outputs = model.step(state, inputs)[1]
    moved = [np.where(one, others, inputs) for one in np.eye(len(inputs), dtype=bool)]
    return np.reshape([model.step(state, row)[1] != outputs for row in moved], (-1, len(outputs))).T
