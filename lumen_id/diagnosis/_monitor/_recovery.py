"""Seeing a fault go, and seeing that it was never there.

A disturbance that has passed may leave the filter wrong, and a wrong filter keeps finding evidence. The open-loop
predictor has used no reading since before the disturbance. If the readings left it by far and have come back to
it, where the fault would show, then the fault is refuted. If it is there after all, the tests find it again.
"""

from lumen_id.diagnosis._diagnoser._fault_kinds import SensorFault, ValveFault
from lumen_id.diagnosis._monitor._isolation import Case
from lumen_id.diagnosis._monitor._signal_check import SignalCheck
from lumen_id.diagnosis._monitor._tests._table import Battery
from lumen_id.estimators.internal import ReconfigurableFilter

CLEAR = 20  # steps for which a fault must seem gone
FAR = 10.0  # healthy standard deviations. The predictor may miss a fault that never took the readings so far
_EXPOSED = 0.25  # the least share of its greatest exposure at which a fault is sure to show
_ERROR_WEIGHT = 0.2  # of a new reading in a dropped sensor's smoothed error
_GONE = 0.25  # the share of its peak below which an error or a change is gone
_AGREES = 3.0  # standard deviations of the innovation, within which a dropped sensor agrees with its estimate


def follow(case: Case, tracker: ReconfigurableFilter, signals: SignalCheck, tests: Battery) -> None:
    """Update a confirmed fault's size, and count the samples for which it has seemed gone."""
    if case.sensor >= 0:
        gone = _follow_sensor(case, tracker, signals)
    elif case.factor >= 0:
        change = tracker.ekf.state.mean.item(case.factor) - case.before
        case.size = change if case.kind and case.kind.grows else case.size
        case.peak = max(case.peak, abs(change))
        gone = abs(change) < _GONE * case.peak and tests.distance.is_back(signals.on_time)
    else:
        gone = not case.modelled and tests.distance.is_back(signals.on_time) and tests.score < 1
    case.gone_for = case.gone_for + 1 if gone else 0


def _follow_sensor(case: Case, tracker: ReconfigurableFilter, signals: SignalCheck) -> bool:
    ekf, j, fresh = tracker.ekf, case.sensor, bool(signals.fresh[case.sensor])
    if fresh:
        case.error += _ERROR_WEIGHT * (ekf.sample.readings.item(j) - ekf.report.outputs.item(j) - case.error)
        case.peak = max(case.peak, abs(case.error))
        if isinstance(case.kind, SensorFault) and case.kind.sized_by_error:
            case.size = case.error
    elif signals.on_time[j]:  # between the readings of a slow sensor, the last one stands
        return case.gone_for > 0
    agrees = abs(case.error) < _AGREES * ekf.state.innovation_std.item(j)
    if isinstance(case.kind, SensorFault):
        return agrees and fresh and abs(case.error) < _GONE * case.peak
    return agrees and signals.is_alive(j)


def would_show(case: Case, tracker: ReconfigurableFilter) -> bool:
    """Whether the commands now expose a confirmed fault. A slow valve does not show at rest."""
    if isinstance(case.kind, ValveFault):
        exposure = case.kind.exposure(tracker, case.valve) / tracker.ekf.input_scale[case.valve]
        case.exposure = max(case.exposure, exposure, 1.0)
    elif case.factor >= 0:
        exposure = tracker.sensitivity(case.factor)
        case.exposure = max(case.exposure, exposure)
    else:
        return True
    return bool(exposure >= max(_EXPOSED, FAR / max(case.departure, FAR)) * case.exposure)
