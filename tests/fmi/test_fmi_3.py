"""An FMU of FMI 3 with several types of variable, in which only the functions that a campaign calls do anything."""

import re
import shutil
import zipfile
from pathlib import Path

import fmpy
import numpy as np
import pytest

from lumen_id import LumenError, simulate
from lumen_id.models._export._fmu import compiled

DESCRIPTION = """<fmiModelDescription fmiVersion="3.0" modelName="sum" instantiationToken="{1}">
<CoSimulation modelIdentifier="sum"/>
<ModelVariables>
  <Float64 name="total" valueReference="0" causality="output"/>
  <Float64 name="gain" valueReference="1" causality="parameter" variability="tunable" start="1"/>
  <Int32 name="gear" valueReference="2" causality="input" start="0"/>
  <Boolean name="high" valueReference="3" causality="output"/>
</ModelVariables>
<ModelStructure><Output valueReference="0"/><Output valueReference="3"/></ModelStructure>
</fmiModelDescription>"""
SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include "fmi3Functions.h"
#define ACCESS(Type) \\
    fmi3Status fmi3Get##Type(void *c, const fmi3ValueReference r[], size_t n, fmi3##Type v[], size_t m) \\
    { while (n--) v[n] = ((double *)c)[r[n]]; return fmi3OK; } \\
    fmi3Status fmi3Set##Type(void *c, const fmi3ValueReference r[], size_t n, const fmi3##Type v[], size_t m) \\
    { while (n--) ((double *)c)[r[n]] = v[n]; return fmi3OK; }
ACCESS(Float64) ACCESS(Int32) ACCESS(Boolean)
void *fmi3InstantiateCoSimulation(fmi3String a, fmi3String b, fmi3String c, bool d, bool e, bool f, bool g,
    const fmi3ValueReference h[], size_t i, void *j, fmi3LogMessageCallback k, fmi3IntermediateUpdateCallback l)
{ return calloc(4, sizeof(double)); }
void fmi3FreeInstance(void *c) { free(c); }
fmi3Status fmi3EnterInitializationMode(void *c, bool a, double b, double t, bool d, double e) { return fmi3OK; }
fmi3Status fmi3ExitInitializationMode(void *c) { return fmi3OK; }
fmi3Status fmi3Terminate(void *c) { return fmi3OK; }
fmi3Status fmi3DoStep(void *c, double t, double h, bool a, bool *event, bool *end, bool *early, double *last)
{
    double *v = c;
    v[0] += h * v[1] * v[2], v[3] = v[2] > 0;
    *event = *early = false, *end = t > 100, *last = t + h;
    return puts("It prints this."), fflush(stdout), fmi3OK;
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_a_campaign_sets_and_reads_each_type(tmp_path):
    header = Path(fmpy.__file__).with_name("c-code").joinpath("fmi3FunctionTypes.h").read_text()
    others = set(re.findall(r"(fmi3\w+)TYPE", header)) - set(re.findall(r"fmi3\w+", SOURCE))
    others -= {f"fmi3{verb}{kind}" for verb in ("Get", "Set") for kind in ("Float64", "Int32", "Boolean")}
    stubs = "".join(f'__attribute__((visibility("default"))) void {name}(void) {{}}\n' for name in others)
    with zipfile.ZipFile(path := tmp_path / "sum.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", DESCRIPTION)
        for name, content in compiled("sum", {"sum.c": SOURCE, "stubs.c": stubs}).items():
            archive.writestr(name.replace(fmpy.platform, fmpy.platform_tuple), content)
    recipe = {"dt": 0.5, "duration": 50, "outputs": ["total", "high"], "inputs": {"gear": [-3, 3]}}
    for run in simulate(path, recipe | {"health": {"gain": [0.5, 1.5]}}, runs=3, workers=1):
        assert np.ptp(run["gain"].values) > 0 and len(np.unique(run["gear"])) > 2
        np.testing.assert_allclose(np.diff(run["total"]), (0.5 * run["gain"] * run["gear"])[:-1], atol=1e-12)
        np.testing.assert_array_equal(run["high"][1:], run["gear"][:-1] > 0)
    with pytest.raises(LumenError, match=r"asked to end.*It prints this"):
        simulate(path, recipe, duration=200, workers=1)
