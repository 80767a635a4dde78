"""The numbers that a test report gives for each phase."""

from collections.abc import Iterator

import numpy as np
from scipy.fft import prev_fast_len, rfft
from scipy.ndimage import median_filter

from lumen_id.datasets import Phase
from lumen_id.datasets.internal import thrust_channels
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._result import Metric

_LOW, _HIGH = 0.1, 0.9  # of the step between idle and the steady level
_STEADY = 0.2  # of a hold, at its beginning or end, gives that level
_MAIN_MOVE = 0.5  # of its range: a command that moves so far is a main valve or an igniter
_LONGEST_SEGMENT, _FEWEST_SAMPLES = 4096, 48  # of a spectrum by Welch's method
# By the number of segments: a peak has so many times the median power of the frequencies about it. A single
# segment is noisier, but shows a slow oscillation.
_PEAK, _BACKGROUND = {4: 7.0, 1: 30.0}, 21
_LOWEST = 3  # cycles in a segment. Less is a trend


def metrics_of(firing: LoggedFiring) -> list[Metric]:
    """Those of the starts and shutdowns, of each hold, and of the whole firing. None is NaN."""
    if firing.metrics is None:
        firing.metrics = _measured(firing)
    return firing.metrics


def _measured(firing: LoggedFiring) -> list[Metric]:
    active = [phase for phase in firing.phases if phase.kind != "idle"]
    metrics = [Metric(phase.name, "duration", phase.end_s - phase.start_s, "s") for phase in active]
    phases = firing.automatic
    for k, phase in enumerate(phases if firing.burn.burns else ()):
        holds = [hold for hold in phases if hold.kind == "hold"]
        if phase.kind == "start" and (later := [hold for hold in holds if hold.start_s > phase.start_s]):
            metrics += _start(firing, phase, later[0])
        if phase.kind == "shutdown" and k and phases[k - 1].kind == "hold":
            metrics += _shutdown(firing, phase, phases[k - 1], phases[min(k + 1, len(phases) - 1)])
    for phase in firing.phases:
        metrics += _hold(firing, phase) if phase.kind == "hold" else ()
    order = {phase.name: phase.start_s for phase in [*phases, *firing.phases]}
    metrics = [*sorted(metrics, key=lambda metric: order[metric.phase]), *_whole(firing)]
    return [
        metric._replace(value=float(f"{metric.value:.9g}")) for metric in metrics if np.isfinite(metric.value)
    ]


def _crossing(shares: np.ndarray, level: float) -> float:
    """The fractional sample at which ``shares`` first reach a level. NaN if they do not, or do from the outset."""
    k = int(np.argmax(shares >= level))
    return k - (shares[k] - level) / (shares[k] - shares[k - 1]) if k else np.nan


def _steady(signal: np.ndarray, hold: Phase, *, late: bool) -> float:
    values = signal[hold.samples][:: -1 if late else 1]
    return float(np.median(values[: max(int(_STEADY * len(values)), 1)]))


def _start(firing: LoggedFiring, start: Phase, hold: Phase) -> Iterator[Metric]:
    signal, first = firing.burn.signal, max(start.samples.start - 1, 0)
    idle = signal[first]
    shares = (signal[first : hold.samples.stop] - idle) / (_steady(signal, hold, late=False) - idle or np.nan)
    lit, risen = first + _crossing(shares, _LOW), first + _crossing(shares, _HIGH)
    moves = [
        (abs(move.after - move.before) < _MAIN_MOVE * np.ptp(firing.burn.commands[name]), move.start)
        for name, own in firing.burn.moves.items()
        for move in own
        if first < move.start <= lit + 1
    ]
    if moves:
        yield Metric(start.name, "ignition_delay", max(lit - min(moves)[1], 0) * firing.dt, "s")
    yield Metric(start.name, "rise_time", (risen - lit) * firing.dt, "s")
    peak = shares[: start.samples.stop - first + 1].max()
    yield Metric(start.name, "overshoot", 100 * max(peak - 1, 0), "%")


def _shutdown(firing: LoggedFiring, shutdown: Phase, hold: Phase, after: Phase) -> Iterator[Metric]:
    signal, first = firing.burn.signal, shutdown.samples.start - 1
    level = _steady(signal, hold, late=True)
    idle = np.median(signal[after.samples]) if after.kind == "idle" else signal[0]
    shares = (level - signal[first : after.samples.stop]) / (level - idle or np.nan)
    yield Metric(shutdown.name, "shutdown_time", max(_crossing(shares, _HIGH) - 1, 0) * firing.dt, "s")


def _hold(firing: LoggedFiring, hold: Phase) -> Iterator[Metric]:
    for name in firing.sensors:
        values, unit = firing.column(name)[hold.samples], firing.units[name]
        if not (known := np.isfinite(values)).any():
            continue
        values = values if known.all() else values[known]
        yield Metric(hold.name, f"{name}.mean", mean := values.mean(), unit)
        if len(values) < 3:
            continue
        line = np.arange(len(values)) - (len(values) - 1) / 2
        rough = values - mean - line * (line @ values / (line @ line))
        yield Metric(hold.name, f"{name}.roughness", np.sqrt(rough @ rough / (len(rough) - 2)), unit)
        if known.all() and np.ptp(values) > 0 and (found := dominant_oscillation(rough)):
            yield Metric(hold.name, f"{name}.oscillation_frequency", found[0] / firing.dt, "Hz")
            yield Metric(hold.name, f"{name}.oscillation_amplitude", found[1], unit)


def dominant_oscillation(values: np.ndarray) -> tuple[float, float] | None:
    """The cycles per sample and the amplitude of the strongest peak that stands out of the spectrum, if any does."""
    found = (_strongest_peak(values, segments) for segments in _PEAK if len(values) >= _FEWEST_SAMPLES)
    return next(filter(None, found), None)


def _strongest_peak(values: np.ndarray, count: int) -> tuple[float, float] | None:
    size = prev_fast_len(max(len(values) // count, _FEWEST_SAMPLES // 2), real=True)
    size = min(size, _LONGEST_SEGMENT) if count > 1 else size
    segments = np.lib.stride_tricks.sliding_window_view(values, size)[:: size // 2]
    window = np.hanning(size + 1)[:-1]
    spectra = rfft((segments - segments.mean(axis=1, keepdims=True)) * window)[:, : _LONGEST_SEGMENT // 2 + 1]
    power = np.square(np.abs(spectra)).mean(axis=0)
    background = median_filter(power, min(_BACKGROUND, len(power)), mode="mirror")
    peaks = (power > _PEAK[count] * background) & (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    peaks[:_LOWEST] = False
    if not peaks.any():
        return None
    peak = int(np.argmax(power * peaks))
    lobe = np.arange(peak - 2, min(peak + 3, len(power)))
    excess = np.maximum(power[lobe] - background[peak], 0)
    amplitude = np.sqrt(4 * excess.sum() / (size * (window @ window)))
    return float(lobe @ excess / excess.sum() / size), float(amplitude)


def _whole(firing: LoggedFiring) -> Iterator[Metric]:
    if burning := sum(end - first for first, end in firing.burn.burns):
        yield Metric("firing", "burn_time", burning * firing.dt, "s")
    thrusts = thrust_channels(firing.sensors)[:1]
    for name in (name for name in firing.sensors if name in (firing.lead, *thrusts)):
        yield Metric("firing", f"{name}.peak", np.fmax.reduce(firing.column(name)), firing.units[name])
    for name in thrusts if firing.active.any() else ():
        thrust = firing.column(name)
        before = thrust[: firing.active.argmax()]
        zero = np.median(before[np.isfinite(before)]) if np.isfinite(before).any() else 0.0
        unit = f"{firing.units[name]}*s" if firing.units[name] else ""
        yield Metric("firing", "total_impulse", np.sum(thrust[firing.active] - zero) * firing.dt, unit)
