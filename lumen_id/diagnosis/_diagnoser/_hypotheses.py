"""The faults that need no examples: each kind on each health factor, sensor or valve."""

from collections.abc import Sequence
from typing import NamedTuple

from lumen_id.diagnosis._diagnoser._fault_kinds import (
    HEALTH_JUMP,
    HEALTH_RAMP,
    KINDS,
    FaultKind,
    SensorFault,
    ValveFault,
)
from lumen_id.diagnosis._diagnoser._valves import Valve
from lumen_id.estimators.internal import RAMP, SENSOR, VALVE, Hypothesis, health_hypotheses
from lumen_id.models import Ports


class Candidate(NamedTuple):
    """A fault that a diagnoser looks for. Several may share a name."""

    name: str
    kind: FaultKind
    hypothesis: Hypothesis


def list_candidates(ports: Ports, valves: Sequence[Valve], modes: Sequence[str]) -> list[Candidate]:
    """Those of the health factors and of the `KINDS` with these modes, in the order of the bank."""
    found = [
        Candidate(ports.health[h.index].name, HEALTH_RAMP if h.kind == RAMP else HEALTH_JUMP, h)
        for h in health_hypotheses(ports, len(ports.health))
    ]
    for place, family, channels, parts in (
        (SENSOR, SensorFault, ports.outputs, ports.outputs.names),
        (VALVE, ValveFault, ports.commands, [valve.name for valve in valves]),
    ):
        kinds = [KINDS[mode] for mode in modes if isinstance(KINDS[mode], family)]
        for index, (channel, part) in enumerate(zip(channels, parts, strict=True)):
            for kind in kinds:
                hypothesis = Hypothesis(
                    place,
                    index,
                    *kind.prior(channel),
                    effect=kind.effect,
                    recall=kind.recall,
                    holds=kind.holds,
                )
                found.append(Candidate(kind.prefix + part, kind, hypothesis))
    return found
