"""What every export says about its model, and users' names as text that no language mistakes for code."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from lumen_id._files import stamp
from lumen_id.models._model import Model, linearised, spectral_radius
from lumen_id.models._ports import Channel

EXPORT_FORMAT = 1
_MARGINAL = 1e-6  # a pole this close to the unit circle is an integrator's


def check_start(model: Model) -> None:
    """Refuse a model without a state at rest to start from. Only one that does not decay may do without."""
    slopes = linearised(model.kernel, model.state_nominal.copy(), model.complete_inputs(None))
    if spectral_radius(slopes.a) < 1 - _MARGINAL:
        model.equilibrium()


def card(model: Model) -> dict[str, Any]:
    """The sample time, the channels and the state at rest, as JSON values."""
    facts = stamp("export", EXPORT_FORMAT) | {"family": model.family, "dt": model.ports.dt}
    for group, channels in (("inputs", model.ports.inputs), ("outputs", model.ports.outputs)):
        facts[group] = [
            {"name": c.name, "unit": c.unit, "delay": int(c.delay), "nominal": float(c.nominal)}
            | {
                end: float(value) if np.isfinite(value) else None
                for end, value in (("low", c.low), ("high", c.high))
            }
            for c in channels
        ]
    return facts | {"rest_state": model.rest_state().tolist(), "problems": problems(model)}


def problems(model: Model) -> list[str]:
    """What the fit found wrong with the model. It travels with every export."""
    return list(model.summary.get("problems", ()))


def busy_point(model: Model, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """A state near rest in which every entry differs, and some rows of inputs. They are the same every time."""
    ports, random = model.ports, np.random.default_rng(0)
    signals = np.r_[ports.inputs.array("scale"), ports.outputs.array("scale")]
    scale = np.r_[model.state_scale, np.repeat(signals, ports.delays)]
    moves = random.uniform(-0.5, 0.5, (steps, len(ports.inputs))) * ports.inputs.array("scale")
    state = model.rest_state() + random.uniform(-0.1, 0.1, len(scale)) * scale
    return state, ports.inputs.array("nominal") + moves


def one_line(text: str) -> str:
    """The text with an escape in place of each character that cannot be printed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """Text for a comment that runs to the end of its line. The last quote keeps it from joining the next."""
    return f'"{one_line(text)}"'


def facts_of(model: Model, channel: Channel) -> str:
    """A channel's kind, dead time and training range, in words."""
    facts = ["health factor"] * (channel in model.ports.health) + [f"nominal {channel.nominal:.6g}"]
    facts += [f"dead time {channel.delay * model.ports.dt:.6g} s"] * (channel.delay > 0)
    if np.isfinite(channel.high - channel.low):
        facts.append(f"{channel.low:.6g} to {channel.high:.6g} in training")
    return ", ".join(facts)


def summary_of(model: Model, channel: Channel) -> str:
    """A channel in one line of a comment."""
    unit = f" in {quoted(channel.unit)}" if channel.unit else ""
    return f"{quoted(channel.name)}{unit}: {facts_of(model, channel)}"


def identifier(text: str) -> str:
    """The text with only the characters that may follow a letter in any language's names."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with underscores added to any that is taken."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
