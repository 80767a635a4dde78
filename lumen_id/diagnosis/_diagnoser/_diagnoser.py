"""Everything that a monitor needs, and its file."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lumen_id._arguments import opened
from lumen_id._errors import LumenError
from lumen_id._files import PathLike, load_arrays, reading, save_arrays
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._capability._capability import Capability
from lumen_id.diagnosis._classifier._examples import Examples
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS
from lumen_id.diagnosis._diagnoser._hypotheses import Candidate, list_candidates
from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._diagnoser._valves import Valve, position_maps
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import Hypothesis, with_factors
from lumen_id.models import Model
from lumen_id.models.internal import unpack_model

if TYPE_CHECKING:
    import xarray as xr

    from lumen_id.datasets import Data

DIAGNOSER_FORMAT = 2
_UNLISTED_MODES = ("gain", "bias", "drift", "stuck", "slow")  # those of a file that lists none


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnoser:
    """A model of the healthy plant with calibrated alarm limits. `fit_diagnoser` makes one.

    Attributes:
        examples: What was learned from labelled faults, if there were any.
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

    @cached_property
    def tracked(self) -> Model:
        """The model with the health inputs that the monitor tracks."""
        return tracked_model(self.model, self.valves)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """The name, kind and hypothesis of each fault that needs no examples."""
        return list_candidates(self.tracked.ports, self.valves, self.modes)

    @property
    def hypotheses(self) -> list[Hypothesis]:
        return [candidate.hypothesis for candidate in self.candidates]

    @property
    def problems(self) -> list[str]:
        """A sentence for each thing that is wrong with its model. A sound one has none."""
        return list(self.model.summary.get("problems", ()))

    @property
    def vouches(self) -> bool:
        """Whether its silence means anything: the model is sound, or it still shows a plant that fails to respond."""
        return not self.problems or bool(self.summary.get("notices_misfire"))

    @cached_property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        return position_maps(self.model, self.valves)

    @cached_property
    def labels(self) -> list[str]:
        """Every possible diagnosis: ``healthy``, the hypotheses, other labels, and last ``unknown``."""
        return label_order(self.candidates, self.examples.labels if self.examples else [])

    def features(self, data: "Data") -> "xr.DataArray":
        """The classifier's inputs over one run, by time and feature."""
        from lumen_id.diagnosis._offline._diagnose import run_features

        return run_features(self, data)

    def save(self, path: PathLike) -> None:
        """Write a self-contained diagnoser file, atomically."""
        header: dict[str, Any] = {"valves": [asdict(valve) for valve in self.valves], "summary": self.summary}
        header["modes"] = list(self.modes)
        arrays = self.noise.pack("noise_") | {
            f"limit_{name}": array for name, array in vars(self.limits).items()
        }
        for name in ("model", "examples", "capability"):
            if (part := getattr(self, name)) is not None:
                header[name], own = part.pack()
                arrays |= {f"{name}_{key}": array for key, array in own.items()}
        save_arrays(path, "diagnoser", DIAGNOSER_FORMAT, header, arrays)

    def __repr__(self) -> str:
        *problems, model = repr(self.model).splitlines()
        return "\n".join([*problems, f"<diagnoser on {model}: {len(self.labels) - 2} named faults>"])


def tracked_model(model: Model, valves: tuple[Valve, ...]) -> Model:
    """``model`` if it has health inputs or no commands, and otherwise with each command's effectiveness."""
    if model.ports.health or not valves:
        return model
    return with_factors(model, "effectiveness", [valve.position for valve in valves if valve.position])


def label_order(candidates: list[Candidate], learned: list[str]) -> list[str]:
    names = [candidate.name for candidate in candidates] + learned
    named = dict.fromkeys(name for name in names if name not in (HEALTHY, UNKNOWN))
    return [HEALTHY, *named, UNKNOWN]


def as_diagnoser(diagnoser: Diagnoser | PathLike) -> Diagnoser:
    """``diagnoser`` itself, or the one in that file."""
    return opened(diagnoser, Diagnoser, load_diagnoser, "diagnoser")


def load_diagnoser(path: PathLike) -> Diagnoser:
    """Open a diagnoser file."""
    header, arrays = load_arrays(path, "diagnoser", DIAGNOSER_FORMAT)

    def own(name: str) -> dict[str, np.ndarray]:
        return {
            key.removeprefix(f"{name}_"): array for key, array in arrays.items() if key.startswith(f"{name}_")
        }

    with reading(path, "diagnoser"):
        modes = tuple(header.get("modes", _UNLISTED_MODES))
        if newer := [mode for mode in modes if mode not in KINDS]:
            raise LumenError(
                f"{path} looks for '{newer[0]}' faults, which this release lacks. Upgrade lumen_id."
            )
        diagnoser = Diagnoser(
            model=unpack_model(header["model"], own("model")),
            valves=tuple(Valve(**valve) for valve in header["valves"]),
            noise=Noise.unpack(arrays, "noise_"),
            limits=Limits.unpack(own("limit")),
            examples=Examples.unpack(header["examples"], own("examples")) if "examples" in header else None,
            capability=Capability.unpack(header["capability"], own("capability"))
            if "capability" in header
            else None,
            summary=header["summary"],
            modes=modes,
        )
        ports = diagnoser.model.ports
        suited = diagnoser.limits.suit(len(ports.outputs), len(diagnoser.hypotheses))
        if not suited or [valve.command for valve in diagnoser.valves] != ports.commands.names:
            raise ValueError("its limits do not match its model")
        diagnoser.noise.check(diagnoser.tracked)
        return diagnoser
