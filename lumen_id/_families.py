"""The model families. Files, `fit`, `compare`, `adapt`, the commands and the conformance tests follow this table.

It names code without importing it, so that ``--help`` stays instant. A file names only its family, and never
chooses the code that is imported.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Family:
    """Where a family's code is, each as ``module:name``.

    Attributes:
        model: Its subclass of `Model`.
        fit: The list of each `CandidateKind` that `fit` tries, if the family is learned from runs alone.
        prior: ``prior(model, freedom, feedback)`` gives a `Structure` that is centred on the model, if the
            family can be adapted.
        slow: Whether `compare` leaves it out by default.
    """

    model: str
    fit: str = ""
    prior: str = ""
    slow: bool = False

    def load(self, part: str) -> Any:
        """The code that one of the first three fields names, or None."""
        return resolve_name(name) if (name := getattr(self, part)) else None


_NETWORK = "lumen_id.fitting._networks._structure:network_prior"
FAMILIES = {
    "linear": Family(
        "lumen_id.models:Network", fit="lumen_id.fitting._families._table:LINEAR", prior=_NETWORK
    ),
    **dict.fromkeys(
        ("wiener", "hammerstein", "neural"),
        Family("lumen_id.models:Network", fit="lumen_id.fitting._families._table:NONLINEAR", prior=_NETWORK),
    ),
    "process": Family(
        "lumen_id.models:ProcessModel",
        fit="lumen_id.fitting._networks._process:CANDIDATES",
        prior=_NETWORK,
    ),
    "narx": Family(
        "lumen_id.models:Narx",
        fit="lumen_id.fitting._families._narx:CANDIDATES",
        prior="lumen_id.fitting._families._narx:narx_prior",
    ),
    "ensemble": Family(
        "lumen_id.models:Ensemble", fit="lumen_id.fitting._families._ensemble:CANDIDATES", slow=True
    ),
    "greybox": Family("lumen_id.models:GreyBox"),
    "engine": Family("lumen_id.engine:Engine"),
    "gas-generator": Family("lumen_id.engine:GasGeneratorEngine"),
}


def learned_families(*, slow: bool = True) -> list[str]:
    """The families that `fit` takes, or only the quick ones."""
    return [name for name, family in FAMILIES.items() if family.fit and (slow or not family.slow)]
