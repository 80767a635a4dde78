"""The faults that need no examples: each kind on each health factor, sensor or valve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lumen_id.diagnosis._diagnoser import _fault_kinds
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS, FaultKind, SensorFault, ValveFault
from lumen_id.diagnosis._diagnoser._valves import Valve
from lumen_id.estimators.internal import Event, Hypothesis, health_hypotheses
from lumen_id.models import Ports


class NamedHypothesis(NamedTuple):
    """A fault that a diagnoser looks for. Several may share a name."""

    name: str
    kind: FaultKind
    hypothesis: Hypothesis


def list_candidates(
    ports: Ports, valves: Sequence[Valve], modes: Sequence[str], conditions: Sequence[str] = (), pace: int = 1
) -> list[NamedHypothesis]:
    """Those of the health factors and of the `KINDS` with these modes, in the order of the bank.

    Inputs that are ``conditions`` are not under test.
    """
    found, untested = [], [f"effectiveness_{name}" for name in conditions]
    for h in health_hypotheses(ports, len(ports.health), pace):
        change = _fault_kinds.HEALTH_RAMP if h.event is Event.RAMP else _fault_kinds.HEALTH_JUMP
        if ports.health[h.index].name not in untested:
            found.append(NamedHypothesis(ports.health[h.index].name, change, h))
    for event, family, channels, parts in (
        (Event.SENSOR, SensorFault, ports.outputs, ports.outputs.names),
        (Event.VALVE, ValveFault, ports.commands, [valve.name for valve in valves]),
    ):
        kinds = [KINDS[mode] for mode in modes if isinstance(KINDS[mode], family)]
        for index, (channel, part) in enumerate(zip(channels, parts, strict=True)):
            for kind in () if channel.name in conditions else kinds:
                # Kinds of one mode are a grid over one fault's parameter, and share that fault's prior.
                weight = 1 / sum(other.mode == kind.mode for other in kinds)
                (std, mean, sign), per = kind.prior(channel), pace if kind.grows else 1
                form = kind.effect, kind.recall, kind.holds, weight, kind.lags
                hypothesis = Hypothesis(event, index, std / per, mean / per, sign, np.inf, *form)
                found.append(NamedHypothesis(kind.prefix + part, kind, hypothesis))
    return found
