"""Everything that a monitor needs, and its file."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from lumen_id._arguments import opened
from lumen_id._files import (
    NewerPartError,
    Packed,
    PathLike,
    embed,
    embedded,
    load_arrays,
    reading,
    save_arrays,
    with_prefix,
)
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._capability._capability import CAPABILITY_FORMAT, Capability
from lumen_id.diagnosis._classifier._examples import EXAMPLES_FORMAT, Examples
from lumen_id.diagnosis._diagnoser._archive import ARCHIVE_FORMAT, Archive
from lumen_id.diagnosis._diagnoser._constants import Constant
from lumen_id.diagnosis._diagnoser._fault_kinds import BIAS, KINDS
from lumen_id.diagnosis._diagnoser._hypotheses import NamedHypothesis, list_candidates
from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._diagnoser._valves import Valve, position_maps
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._panel._features import columns
from lumen_id.diagnosis._panel._panel import PANEL_FORMAT, Panel
from lumen_id.diagnosis._panel._recognition import RECOGNISER_FORMAT, Recogniser
from lumen_id.diagnosis._sequences._run_wise import RUN_WISE_FORMAT, RunWise
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import Hypothesis, with_factors
from lumen_id.models import Model
from lumen_id.models.internal import MODEL_FORMAT, unpack_model

DIAGNOSER_FORMAT = 4
# Those of a file that lists none.
_UNLISTED_MODES = ("gain", "bias", "drift", "stuck", "slow")
_UNLISTED_TESTS = ("chi-square", "mean shift", "slow mean shift", "variance", "sensor variance", "distance")
# The parts that have a format of their own: its version, and how to unpack it.
_PARTS: dict[str, tuple[int, Callable[..., Any]]] = {
    "model": (MODEL_FORMAT, unpack_model),
    "examples": (EXAMPLES_FORMAT, Examples.unpack),
    "capability": (CAPABILITY_FORMAT, Capability.unpack),
    "panel": (PANEL_FORMAT, Panel.unpack),
    "recogniser": (RECOGNISER_FORMAT, Recogniser.unpack),
    "run_wise": (RUN_WISE_FORMAT, RunWise.unpack),
    "archive": (ARCHIVE_FORMAT, Archive.unpack),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MonitorDesign:
    """What a `Monitor` runs on, and a diagnoser file holds: a model of the healthy plant, and alarm limits.

    Attributes:
        examples, recogniser: What was learned from any labelled faults: on the filter's residuals, and on the
            panel's.
        panel: The detectors that work beside the filter, and the conditions of the healthy data.
        filter_leads: Whether the filter may raise an alarm that the panel does not.
        conditions: The model's inputs that are measured and not commanded.
        constants: The commands and conditions that are no inputs, since they never moved in the healthy data.
        rivals: By sensor, the health factors that move little else, so that they look like its drift.
        stride: How many samples of a log are averaged into one step of the model.
        run_wise: The family of the healthy runs, if they repeat one sequence.
        archive: The runs that it learned from.
        summary: How it was fitted and calibrated, as JSON values.
        modes: The kinds of sensor and valve fault that it looks for, and was calibrated for.
    """

    model: Model
    valves: tuple[Valve, ...]
    noise: Noise
    limits: Limits
    examples: Examples | None = None
    capability: Capability | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    modes: tuple[str, ...] = field(default_factory=lambda: tuple(KINDS))
    panel: Panel | None = None
    recogniser: Recogniser | None = None
    filter_leads: bool = True
    conditions: tuple[str, ...] = ()
    constants: tuple[Constant, ...] = ()
    rivals: dict[str, list[str]] = field(default_factory=dict)
    stride: int = 1
    archive: Archive | None = None
    run_wise: RunWise | None = None

    @property
    def dt(self) -> float:
        """The sample time of the logs, in seconds. That of `model` is the monitor's step, and may be longer."""
        return self.model.ports.dt / self.stride

    @property
    def inputs(self) -> list[str]:
        """The commands and then the conditions, as `Monitor.step` takes them."""
        return self.model.ports.commands.names

    @cached_property
    def tracked(self) -> Model:
        """The model with the health inputs that the monitor tracks."""
        return tracked_model(self.model, self.valves)

    @cached_property
    def candidates(self) -> list[NamedHypothesis]:
        """The name, kind and hypothesis of each fault that needs no examples."""
        return list_candidates(self.tracked.ports, self.valves, self.modes, self.conditions, self.limits.pace)

    @property
    def hypotheses(self) -> list[Hypothesis]:
        return [candidate.hypothesis for candidate in self.candidates]

    @property
    def problems(self) -> list[str]:
        """A sentence for each thing that is wrong with its model. A sound one has none."""
        return list(self.model.summary.get("problems", ()))

    @property
    def vouches(self) -> bool:
        """Whether its silence means anything: it rests on no unsound model, or it would notice a misfire."""
        noticed = True if self.run_wise and self.run_wise.leads else self.summary.get("notices_misfire")
        return not (self.problems and self.filter_leads) if noticed is None else bool(noticed)

    @cached_property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        return position_maps(self.model, self.valves)

    @cached_property
    def labels(self) -> list[str]:
        """Every possible diagnosis: ``healthy``, the hypotheses, other labels, and last ``unknown``."""
        learned = [
            name for part in (self.examples, self.recogniser, self.run_wise) if part for name in part.labels
        ]
        return label_order(self.candidates, learned)

    def shared_with_rivals(self, probabilities: np.ndarray, sensor: int) -> np.ndarray | None:
        """By label, with that of a gradual error of this sensor shared among its `rivals`. None if it has none."""
        name = self.model.ports.outputs[sensor].name
        if not (rivals := [self.labels.index(rival) for rival in self.rivals.get(name, ())]):
            return None
        shared, own = probabilities.copy(), self.labels.index(BIAS.prefix + name)
        shared[own] /= 1 + len(rivals)
        shared[rivals] += shared[own]
        return shared

    def pack(self) -> Packed:
        """JSON values and arrays; `unpack` undoes it."""
        header = {
            "valves": list(map(asdict, self.valves)),
            "summary": self.summary,
            "modes": list(self.modes),
            "tests": list(self.limits.tests),
            "filter_leads": self.filter_leads,
            "conditions": list(self.conditions),
            "constants": list(map(list, self.constants)),
            "rivals": self.rivals,
            "stride": self.stride,
        }
        limits = {f"limit_{name}": array for name, array in self.limits.pack().items()}
        packed = header, self.noise.pack("noise_") | limits
        for name, (version, _) in _PARTS.items():
            if (part := getattr(self, name)) is not None:
                embed(packed, name, version, part.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        modes = tuple(header.get("modes", _UNLISTED_MODES))
        if newer := [mode for mode in modes if mode not in KINDS]:
            raise NewerPartError(f"It looks for '{newer[0]}' faults, which this one lacks. Upgrade lumen_id.")
        stored = {name: part for name, part in _PARTS.items() if name in header}
        design = cls(
            valves=tuple(Valve(**valve) for valve in header["valves"]),
            noise=Noise.unpack(arrays, "noise_"),
            limits=Limits.unpack(with_prefix(arrays, "limit_"), header.get("tests", _UNLISTED_TESTS)),
            summary=header["summary"],
            modes=modes,
            filter_leads=header.get("filter_leads", True),
            conditions=tuple(header.get("conditions", ())),
            constants=tuple(Constant(*fields) for fields in header.get("constants", ())),
            rivals=header.get("rivals", {}),
            stride=max(int(header.get("stride", 1)), 1),
            **{name: unpack(*embedded((header, arrays), name, v)) for name, (v, unpack) in stored.items()},
        )
        ports = design.model.ports
        suited = design.limits.suit(len(ports.outputs), len(design.hypotheses))
        if not suited or [valve.command for valve in design.valves] != ports.commands.names:
            raise ValueError("its limits do not match its model")
        design.noise.check(design.tracked)
        if panel := design.panel:
            features = len(columns(len(panel.sensors), len(ports.commands) + len(ports.outputs))["both"])
            if (panel.signals.inputs, panel.signals.outputs) != (design.inputs, ports.outputs.names) or (
                design.recogniser and design.recogniser.columns.max() >= features
            ):
                raise ValueError("its detectors do not match its model")
        return design

    def save(self, path: PathLike) -> None:
        """Write a self-contained diagnoser file, atomically."""
        save_arrays(path, "diagnoser", DIAGNOSER_FORMAT, *self.pack())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with reading(path, "diagnoser"):
            return cls.unpack(*load_arrays(path, "diagnoser", DIAGNOSER_FORMAT))

    def __repr__(self) -> str:
        *problems, model = repr(self.model).splitlines()
        return "\n".join([*problems, f"<diagnoser on {model}: {len(self.labels) - 2} named faults>"])


def tracked_model(model: Model, valves: tuple[Valve, ...]) -> Model:
    """``model`` if it has health inputs or no commands, and otherwise with each command's effectiveness."""
    if model.ports.health or not valves:
        return model
    return with_factors(model, "effectiveness", [valve.position for valve in valves if valve.position])


def label_order(candidates: list[NamedHypothesis], learned: list[str]) -> list[str]:
    names = [candidate.name for candidate in candidates] + learned
    named = dict.fromkeys(name for name in names if name not in (HEALTHY, UNKNOWN))
    return [HEALTHY, *named, UNKNOWN]


def as_design(diagnoser: MonitorDesign | PathLike) -> MonitorDesign:
    """``diagnoser`` itself, or the one in that file."""
    return opened(diagnoser, MonitorDesign, MonitorDesign.load, "diagnoser")
