"""What an FMU says about itself. Reading that runs none of its code."""

import io
import zipfile
from dataclasses import dataclass, field
from typing import Any

from lumen_id._errors import LumenError, import_extra
from lumen_id._files import PathLike, as_path
from lumen_id.datasets.internal import pick


@dataclass(frozen=True)
class Variable:
    """A numeric scalar of an FMU.

    Attributes:
        kind: Its type, as in the names of the standard's functions to get and set it.
        start: Its start value, or None if it has none that may be set.
        tunable: Whether it may also be set during a run.
    """

    name: str
    reference: int
    kind: str
    unit: str
    start: float | None
    tunable: bool

    @property
    def whole(self) -> bool:
        """Whether its values are whole numbers."""
        return not self.kind.startswith(("Real", "Float"))


@dataclass(frozen=True)
class Fmu:
    """An FMU with its whole ``content``, since a cluster's workers may not see this disk."""

    name: str
    content: bytes = field(repr=False)
    variables: dict[str, Variable]
    step: float | None

    def variable(self, name: str) -> Variable:
        return self.variables[pick(name, list(self.variables), self.name, "numeric variable")]

    def settable(self, name: str) -> Variable:
        if (variable := self.variable(name)).start is None:
            raise LumenError(
                f"{self.name} computes '{name}', so it cannot be set. Name an input or a parameter."
            )
        return variable


def open_fmu(path: PathLike) -> Fmu:
    fmpy, file = import_extra("fmpy", "export"), as_path(path)
    if not file.is_file():
        raise LumenError(f"There is no FMU at {path}. Check the path.")
    content = file.read_bytes()
    try:
        description = fmpy.read_model_description(io.BytesIO(content), validate=False)
        entries = zipfile.ZipFile(io.BytesIO(content)).namelist()
        variables = {
            v.name: _variable(v, description.fmiVersion) for v in description.modelVariables if _is_number(v)
        }
    except Exception as error:  # FMPy raises errors of many types
        raise LumenError(f"{path} is damaged or is not an FMU ({error}). Export it again.") from error
    if description.coSimulation is None or description.fmiVersion == "1.0":
        raise LumenError(
            f"{path} is not for co-simulation with FMI 2 or 3. Export it again as that, with its solver."
        )
    if not any(
        e.startswith((f"binaries/{fmpy.platform}/", f"binaries/{fmpy.platform_tuple}/")) for e in entries
    ):
        raise LumenError(
            f"{path} has no binary for {fmpy.platform}. Export it for this platform or, if it holds its "
            f"sources, run: fmpy compile {path}"
        )
    step = description.defaultExperiment and description.defaultExperiment.stepSize
    return Fmu(file.name, content, variables, float(step) if step else None)


def _is_number(variable: Any) -> bool:
    return variable.type not in ("String", "Binary", "Clock") and not variable.dimensions


def _variable(variable: Any, version: str) -> Variable:
    given = variable.causality == "input" or (
        variable.initial == "exact" and variable.variability != "constant"
    )
    start = {"true": "1", "false": "0"}.get(text := variable.start or "0", text)
    enumeration = "Integer" if version == "2.0" else "Int64"
    return Variable(
        name=variable.name,
        reference=variable.valueReference,
        kind=enumeration if variable.type == "Enumeration" else variable.type,
        unit=variable.unit or getattr(variable.declaredType, "unit", None) or "",
        start=float(start) if given else None,
        tunable=variable.causality == "input"
        or (variable.causality, variable.variability) == ("parameter", "tunable"),
    )
