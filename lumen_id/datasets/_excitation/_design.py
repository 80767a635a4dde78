"""Test sequences for identification, within amplitude and rate limits."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import MAX_SEED, name_list, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id.datasets._excitation._signals import SIGNALS, Request
from lumen_id.datasets._run import make_run

_MAX_VALUES = 20_000_000


def _follow(target: np.ndarray, rest: float, step: float) -> np.ndarray:
    """Follow ``target`` from ``rest`` and back to it, changing by at most ``step`` a sample."""
    if np.isfinite(step):
        reach = step * np.arange(len(target))[::-1]
        target = target.clip(rest - reach, rest + reach)
    values, value = target.tolist(), rest
    values[-1] = rest
    for index, wanted in enumerate(values):
        values[index] = value = min(max(wanted, value - step), value + step)
    return np.array(values)


def _numbers(what: str, given: Any, shape: tuple[int, ...] = ()) -> Any:
    """One finite float, or a list of them."""
    with suppress(TypeError, ValueError, OverflowError):
        values = np.array(given, float)
        if values.shape == shape and np.isfinite(values).all():
            return values.tolist()
    form = "two finite numbers, the lowest and the highest" if shape else "a finite number"
    raise LumenError(f"{what} must be {form}, not {given!r:.60}.")


def _by_input(what: str, given: Any, inputs: Mapping[str, Any]) -> dict[str, float]:
    """Values by input, from a dictionary or from one value for all. None and infinity give none."""
    values = given if isinstance(given, Mapping) else dict.fromkeys(inputs, given)
    for name in values:
        check_choice("input", name, inputs)
    return {
        name: _numbers(f"The {what} of '{name}'", value)
        for name, value in values.items()
        if value is not None and not (isinstance(value, float) and value == np.inf)
    }


def excite(
    inputs: Mapping[str, tuple[float, float]],
    *,
    signal: str = "aprbs",
    duration: float = 60.0,
    rate: float = 20.0,
    max_rate: float | Mapping[str, float] | None = None,
    band: tuple[float, float] | None = None,
    start: Mapping[str, float] | None = None,
    rest: float | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Design a test sequence that starts and ends at rest, and never leaves the given limits.

    Args:
        inputs: The lowest and highest value of each command. Names alone range from 0 to 1.
        signal: ``aprbs`` (steps to random levels) shows static nonlinearity best. ``multisine`` puts the most
            power into a band. ``chirp`` sweeps through the band, and makes a resonance easy to see.
        duration: Seconds in all.
        rate: Samples per second.
        max_rate: The fastest change allowed per second, for all commands or by name.
        band: The frequencies to excite, in Hz. Steps are held for half a period of these. By default from six
            periods in the test (a multisine: one) up to a tenth of the sample rate.
        start: The value of each command at rest. The default is the middle of its range.
        rest: Seconds at rest before and after the signal. The default is 3 % of the duration.
        seed: Another seed gives another sequence of steps, or other phases of a multisine.
    """
    check_choice("signal", signal, list(SIGNALS))
    ranges = inputs if isinstance(inputs, Mapping) else dict.fromkeys(name_list(inputs), (0, 1))
    inputs = {name: _numbers(f"The range of '{name}'", span, (2,)) for name, span in ranges.items()}
    duration, rate = _numbers("The duration", duration), _numbers("The rate", rate)
    seed = whole_number("seed", seed, -MAX_SEED)
    if not inputs or not (rate > 0 and duration > 0 and duration * rate * len(inputs) <= _MAX_VALUES):
        raise LumenError(
            f"Give at least one input, and a positive duration and rate for at most {_MAX_VALUES:,} values."
        )
    samples = round(duration * rate)
    rest = 0.03 * duration if rest is None else _numbers("The rest", rest)
    if not 0 <= rest * rate <= (samples - 16) / 2:
        raise LumenError("The test needs 16 samples between its rests. Lengthen it, or shorten the rests.")
    margin = round(rest * rate)
    active = samples - 2 * margin
    usual = min((1 if signal == "multisine" else 6) / active, 0.05) * rate, rate / 10
    low, high = usual if band is None else _numbers("The band", band, (2,))
    if not 0 < low < high <= rate / 2:
        raise LumenError(
            f"The band must rise, from above 0 to at most {rate / 2:g} Hz, half the sample rate."
        )
    speeds, starts = _by_input("rate limit", max_rate, inputs), _by_input("start", start, inputs)
    channels = {}
    for index, (name, (lowest, highest)) in enumerate(inputs.items()):
        middle, half = (highest + lowest) / 2, (highest - lowest) / 2
        resting, speed = starts.get(name, middle), speeds.get(name)
        step = np.inf if speed is None else speed / rate
        if not (0 < half < np.inf and lowest <= resting <= highest and step > 0):
            raise LumenError(
                f"The limits of '{name}' cannot be met. Give its lowest value before its highest, "
                "a start between them, and a positive rate limit."
            )
        random = np.random.default_rng([seed % 2**63, index])
        request = Request(active, (low / rate, high / rate), step / half, index, len(inputs), random)
        target = (middle + half * SIGNALS[signal](request)).clip(lowest, highest)
        target = np.r_[np.full(margin, resting), target, np.full(margin, resting)]
        target[0] = resting
        channels[name] = _follow(target, resting, step)
    roles = dict.fromkeys(inputs, "command")
    return make_run(np.arange(samples) / rate, channels, name=signal, roles=roles, metadata={"seed": seed})
