"""The signals of test sequences: steps, multisines and sweeps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lumen_id._errors import LumenError

_CLIP = 1.2  # standard deviations at which a multisine is clipped, to lower its crest factor


@dataclass(frozen=True)
class Request:
    """One input's signal, in samples, on a scale where its limits are -1 and 1."""

    samples: int
    band: tuple[float, float]  # cycles per sample
    step: float  # the largest change from one sample to the next
    index: int
    inputs: int
    random: np.random.Generator


def _aprbs(request: Request) -> np.ndarray:
    """Steps to random levels. Levels and hold times are stratified, so that a short test covers both."""
    shortest, longest = (max(1.0, 0.5 / frequency) for frequency in request.band[::-1])
    ramp = 1 / request.step  # half the range at the rate limit, so that most levels are reached
    batch = int(np.clip(request.samples / (np.sqrt(shortest * longest) * 1.5 + ramp), 4, 64))
    pieces: list[np.ndarray] = []
    total = 0
    while total < request.samples:
        levels, holds = (
            (request.random.permutation(batch) + request.random.random(batch)) / batch for _ in range(2)
        )
        lengths = np.ceil(shortest * (longest / shortest) ** holds + min(ramp, request.samples)).astype(int)
        pieces.append(np.repeat(2 * levels - 1, lengths))
        total += len(pieces[-1])
    return np.concatenate(pieces)[: request.samples]


def _multisine(request: Request) -> np.ndarray:
    """One period. Inputs take turns on the frequency lines, which makes them exactly uncorrelated."""
    count = request.samples
    first, last = max(1, round(request.band[0] * count)), min(int(request.band[1] * count), (count - 1) // 2)
    lines = np.arange(first, last + 1)[request.index :: request.inputs]
    if len(lines) < 2:
        raise LumenError(
            "The band holds too few frequencies for a multisine. Widen it, or lengthen the test."
        )
    phases = np.exp(2j * np.pi * request.random.random(len(lines)))
    # Under a rate limit, roll off the high frequencies before giving up amplitude.
    for corner in np.geomspace(10 * lines[-1], lines[0], 16):
        signal = _low_crest(count, lines, 1 / (1 + (lines / corner) ** 2), phases)
        steepest = np.abs(np.diff(signal)).max()
        if steepest <= request.step:
            return signal
    return signal * request.step / steepest


def _low_crest(count: int, lines: np.ndarray, amplitudes: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Lower the peaks by clipping and restoring the spectrum in turn, and scale them to one."""
    spectrum = np.zeros(count // 2 + 1, complex)
    for _ in range(40):
        spectrum[lines] = amplitudes * phases
        signal = np.fft.irfft(spectrum, count)
        signal /= np.abs(signal).max()
        limit = _CLIP * signal.std()
        phases = np.exp(1j * np.angle(np.fft.rfft(signal.clip(-limit, limit))[lines]))
    return signal


def _chirp(request: Request) -> np.ndarray:
    """A logarithmic sweep. Each input starts at another point of it, which keeps them uncorrelated."""
    frequency = np.geomspace(*request.band, request.samples)
    frequency = np.roll(frequency, request.samples * request.index // request.inputs)
    amplitude = np.minimum(1, request.step / (2 * np.pi * frequency))
    return amplitude * np.sin(2 * np.pi * np.cumsum(frequency))


SIGNALS: dict[str, Callable[[Request], np.ndarray]] = {
    "aprbs": _aprbs,
    "multisine": _multisine,
    "chirp": _chirp,
}
