"""Leaving a case that the healthy model has refuted.

A disturbance that has passed may leave the filter wrong, and a wrong filter keeps finding evidence. The shadow
has used no reading since before the disturbance. If the readings left it by far and have come back to it, where
the fault would show, then the fault is not there. If it is after all, the tests find it again.
"""

from collections.abc import Sequence

import numpy as np

from lumen_id.diagnosis._diagnoser._fault_kinds import ValveFault
from lumen_id.diagnosis._monitor._case import Case
from lumen_id.diagnosis._monitor._shadows import AGEING_STEP
from lumen_id.diagnosis._monitor._watch import Watch
from lumen_id.estimators.internal import Bank, Core

_FAR = 10.0  # healthy standard deviations. The shadow may miss a fault that never took the readings so far
_EXPOSED = 0.25  # the least share of its greatest exposure at which a fault is sure to show


def went_far(cases: Sequence[Case]) -> bool:
    return all(case.departure > _FAR for case in cases)


def would_show(case: Case, core: Core, bank: Bank) -> bool:
    """Whether the commands now lay a confirmed fault open. A slow valve does not show at rest."""
    if isinstance(case.kind, ValveFault):
        exposure = case.kind.exposure(core, case.valve) / core.gate.command_scale[case.valve]
        case.exposure = max(case.exposure, exposure, 1.0)
    elif case.before is not None:
        slopes = core.jacobian[:, core.columns[bank.indices[case.hypothesis]]]
        exposure = float(np.linalg.norm(slopes / core.scale[core.n_factors : core.rates]))
        case.exposure = max(case.exposure, exposure)
    else:
        return True
    return bool(exposure >= max(_EXPOSED, _FAR / max(case.departure, _FAR)) * case.exposure)


def return_to_shadow(core: Core, bank: Bank, watch: Watch) -> None:
    """Give the filter the shadow's health, state and offsets, and forget all evidence."""
    s, n_commands = watch.older[0], len(core.previous)
    parts = watch.inputs[s, n_commands:][: core.n_factors], watch.states[s, : core.order], watch.offsets[s]
    core.mean[: core.rates], core.mean[core.rates : core.lines[0]] = np.concatenate(parts), 0.0
    core.slowness[:], factors = 0.0, np.arange(core.n_factors)
    core.covariance[factors, factors] += (
        AGEING_STEP * core.scale[factors]
    ) ** 2  # it may have aged meanwhile
    bank.adopt(np.zeros(len(bank.kinds)))
    watch.forget()
