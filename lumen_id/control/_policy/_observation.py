"""What a policy sees, and how its actions become commands. Training and service share this code."""

from dataclasses import dataclass

import numpy as np

from lumen_id._arguments import number, store, whole_number
from lumen_id._compiled import Record, array, finite, inline, jit, variable
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._pi._pi import PI
from lumen_id.control._task._references import ramp_slope
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.models import Channels, Kernel, Model
from lumen_id.models.internal import advance

ACTIONS = ("rate", "absolute", "correction")
_RATE, _ABSOLUTE = ACTIONS.index("rate"), ACTIONS.index("absolute")
MAX_STACK = 64

# Stored policies depend on these constants. Changing one needs a new policy format.
_AHEAD = (1, 4, 12)  # samples beyond the commands' dead time at which outputs are predicted
_FINE = 0.03  # errors below this share of an output's scale are seen linearly, larger ones logarithmically
_QUICK, _SLOW = 0.25, 0.04  # the weights of a new sample in the smoothed reading and the smoothed error
_CURVE = 3.0  # a rate action a moves by sinh(3 a) / sinh(3), which resolves small moves finely
_REACH = 6.0  # standardised values are clipped here
_RAMP_AHEAD = 10.0  # samples over which a set point's slope is shown as an error
_PER_SETPOINT = 5  # entries of an observation: the set point, three errors and the slope


@dataclass(frozen=True, kw_only=True)
class PolicyDesign:
    """A policy's inputs and actions.

    Attributes:
        action: ``rate`` moves each command, ``absolute`` sets it, and ``correction`` adds to a PI's.
        bound: The largest move per sample, or the largest correction, as a share of the command's range.
        stack: How many samples of readings, set points and commands the policy sees at once.
        context: Whether it also sees estimated health, fault flags, and the errors that the model predicts.
    """

    action: str = "rate"
    bound: float = 0.2
    stack: int = 1
    context: bool = True

    def __post_init__(self) -> None:
        check_choice("kind of action", self.action, ACTIONS)
        if not 0 < number("The bound on an action", self.bound) <= 1:
            raise LumenError(f"The bound on an action must be above 0 and at most 1, not {self.bound}.")
        store(self, stack=whole_number("stack", self.stack, 1, MAX_STACK))


class PolicyMemory(Record):
    """What a policy remembers within an episode."""

    commands: np.ndarray = array("commands")  # the last ones given
    action: np.ndarray = array("commands")
    pi_commands: np.ndarray = array("commands")
    held: np.ndarray = array("sensors")  # the last finite value of each output
    setpoint: np.ndarray = array("tracked")
    change: np.ndarray = array("tracked")  # of the set point
    smoothed_reading: np.ndarray = array("tracked")
    smoothed_error: np.ndarray = array("tracked")
    frames: np.ndarray = array("stack", "frame")  # the observations of the last samples, newest first
    started: bool = variable(False)


class Lookahead(Record):
    """A model's prediction from a context, if the commands are held."""

    _local = ("kernel",)

    kernel: Kernel
    delays: np.ndarray  # the model's, but none on the outputs
    delay_lines: np.ndarray
    ahead: np.ndarray  # the predicted samples that are shown
    limited: np.ndarray  # the outputs with limits and no set point
    health_nominal: np.ndarray
    health_scale: np.ndarray
    state: np.ndarray = array("augmented")  # these three are scratch space
    inputs: np.ndarray = array("steps", "inputs")
    outputs: np.ndarray = array("steps", "outputs")

    def __init__(self, model: Model, task: Task) -> None:
        self._model, ports, names = model, model.ports, model.ports.outputs.names
        limited = dict.fromkeys(limit.name for limit in task.watching(names).enforced)
        self.limited = np.array([names.index(name) for name in limited if name not in task.tracked], np.int64)
        self.delays = np.pad(ports.commands.delays, (0, len(ports.health) + len(names)))
        self.delay_lines, self.ahead = model.delay_lines.copy(), self.delays.max() + np.array(_AHEAD)
        self.health_nominal, self.health_scale = ports.health.array("nominal"), ports.health.array("scale")
        self.width = (len(_AHEAD) + 1) * len(task.tracked) + len(self.limited)
        self.width += 2 * len(ports.health) + len(ports.commands) + 1
        augmented, steps = model.delay_lines[-1], self.ahead[-1] + 1
        super().__init__(augmented=augmented, steps=steps, inputs=len(ports.inputs), outputs=len(names))

    def _bind(self) -> None:
        self.kernel = self._model.kernel


class Interface(Record):
    """Stands between a plant and a policy's network for one episode.

    Args:
        model: The model that contexts refer to, if the design uses them.
        pi: The controller that a correction adds to.

    Attributes:
        width: The length of an observation.
    """

    kind: int  # of action, as a place in `ACTIONS`
    bound: float
    low: np.ndarray
    high: np.ndarray
    nominal: np.ndarray  # of each sensor
    scale: np.ndarray
    tracked: np.ndarray
    past: PolicyMemory

    def __init__(
        self, design: PolicyDesign, task: Task, sensors: Channels, model: Model | None, pi: PI | None
    ) -> None:
        self.tracked = np.array(task.tracked_among(sensors.names, "tracked sensor"), np.int64)
        self.kind, self.bound = ACTIONS.index(design.action), float(design.bound)
        self.low, self.high = task.low, task.high
        self.nominal, self.scale, self._pi = sensors.array("nominal"), sensors.array("scale"), pi
        self._lookahead = Lookahead(model, task) if design.context and model else None
        count, tracked, stack = len(task.commands), len(task.tracked), design.stack
        frame = len(sensors) + _PER_SETPOINT * tracked + (3 if pi else 2) * count
        self.past = PolicyMemory(
            commands=count, sensors=len(sensors), tracked=tracked, stack=stack, frame=frame
        )
        self.width = self.past.frames.size + (self._lookahead.width if self._lookahead else 0)
        self.reset((task.low + task.high) / 2)

    def reset(self, commands: np.ndarray) -> None:
        """Start an episode, or take over, from the ``commands`` now applied."""
        past, commands = self.past, commands.copy()
        past.clear()
        past.commands[:], past.pi_commands[:], past.held[:] = commands, commands, self.nominal
        if self._pi is not None:
            self._pi.reset(commands)

    def observe(
        self, readings: np.ndarray, setpoint: np.ndarray, context: Context | None, out: np.ndarray
    ) -> None:
        """Take in a sample, and write the observation to ``out``. A context comes with its own ``readings``."""
        outputs, lookahead = readings, self._lookahead
        if lookahead and context:
            outputs, state, offsets, health = context.outputs, context.state, context.offsets, context.health
            faults = context.health_std, context.usable_sensors, context.stuck_at, context.alarm
            _describe_context(self, lookahead, out, setpoint, state, offsets, health, *faults)
        if self._pi is not None:
            self.past.pi_commands[:] = self._pi.step(readings, setpoint, None)
        _describe_sample(self, out, outputs, readings, setpoint)

    def act(self, action: np.ndarray) -> np.ndarray:
        """The commands for an action from -1 to 1. The next call overwrites them."""
        _act(self, action)
        return self.past.commands


@inline
def _clipped(value: float, bound: float) -> float:
    """NaN stays NaN, so that the action shows it."""
    return -bound if value < -bound else bound if value > bound else value


@inline
def _standard(value: float, nominal: float, scale: float) -> float:
    return _clipped((value - nominal) / scale, _REACH)


@inline
def _compressed(error: float, scale: float) -> float:
    return _clipped(0.5 * np.arcsinh(error / (_FINE * scale)), _REACH)


@jit
def _describe_sample(
    interface: Interface, out: np.ndarray, outputs: np.ndarray, readings: np.ndarray, setpoint: np.ndarray
) -> None:
    """Push this sample onto the stack, and copy the stack out. A missing reading keeps its last value."""
    past, frames, held = interface.past, interface.past.frames, interface.past.held
    for row in range(len(frames) - 1, 0, -1):
        for c in range(frames.shape[1]):
            frames[row, c] = frames[row - 1, c]
    frame, c, count = frames[0], len(held), len(past.commands)
    for j in range(len(held)):
        if finite(outputs[j]):
            held[j] = outputs[j]
        frame[j] = _standard(held[j], interface.nominal[j], interface.scale[j])
    for t, j in enumerate(interface.tracked):
        target, scale = setpoint[t], interface.scale[j]
        reading = readings[j] if finite(readings[j]) else held[j]
        if not past.started:
            past.setpoint[t], past.smoothed_reading[t] = target, reading
        change = target - past.setpoint[t]
        slope = ramp_slope(change, past.change[t])
        past.setpoint[t], past.change[t] = target, change
        past.smoothed_reading[t] += _QUICK * (reading - past.smoothed_reading[t])
        past.smoothed_error[t] += _SLOW * (_clipped(target - reading, scale) - past.smoothed_error[t])
        frame[c] = _standard(target, interface.nominal[j], scale)
        frame[c + 1] = _compressed(target - held[j], scale)
        frame[c + 2] = _compressed(target - past.smoothed_reading[t], scale)
        frame[c + 3] = _compressed(past.smoothed_error[t], scale)
        frame[c + 4] = _compressed(_RAMP_AHEAD * slope, scale)
        c += _PER_SETPOINT
    for i, command in enumerate(past.commands):
        low, high = interface.low[i], interface.high[i]
        middle, half = 0.5 * (low + high), 0.5 * (high - low)
        frame[c + i], frame[c + count + i] = 2.0 * (command - middle) / half, past.action[i]
        if c + 2 * count < len(frame):
            frame[c + 2 * count + i] = _compressed(past.pi_commands[i] - command, half)
    for row in range(len(frames)):
        for c in range(len(frame)):
            out[row * len(frame) + c] = frames[row, c] = frames[row, c] if past.started else frame[c]
    past.started = True


@jit
def _predict(
    lookahead: Lookahead, state: np.ndarray, health: np.ndarray, stuck_at: np.ndarray, commands: np.ndarray
) -> None:
    """Fill the lookahead's ``outputs``. A stuck valve ignores what waits in its delay line too."""
    lines, count = lookahead.delay_lines, len(commands)
    for i in range(len(state)):
        lookahead.state[i] = state[i]
    for i in range(count + len(health)):
        stuck = i < count and finite(stuck_at[i])
        held = stuck_at[i] if stuck else commands[i] if i < count else health[i - count]
        lookahead.inputs[:, i] = held
        if stuck:
            lookahead.state[lines[i] : lines[i + 1]] = held
    advance(lookahead.kernel, lookahead.delays, lookahead.state, lookahead.inputs, lookahead.outputs)


@jit
def _describe_context(
    interface: Interface,
    lookahead: Lookahead,
    out: np.ndarray,
    setpoint: np.ndarray,
    state: np.ndarray,
    offsets: np.ndarray,
    health: np.ndarray,
    health_std: np.ndarray,
    usable: np.ndarray,
    stuck_at: np.ndarray,
    alarm: bool,
) -> None:
    """After the stack: the errors and limited outputs to come, then health and the fault flags."""
    _predict(lookahead, state, health, stuck_at, interface.past.commands)
    predicted, c = lookahead.outputs, interface.past.frames.size
    for step in lookahead.ahead:
        for t, j in enumerate(interface.tracked):
            out[c] = _compressed(setpoint[t] - predicted[step, j] - offsets[j], interface.scale[j])
            c += 1
    for j in lookahead.limited:
        out[c] = _standard(predicted[-1, j] + offsets[j], interface.nominal[j], interface.scale[j])
        c += 1
    for i, scale in enumerate(lookahead.health_scale):
        out[c] = 0.5 * _standard(health[i], lookahead.health_nominal[i], scale)
        out[c + 1] = _standard(health_std[i], 0.0, scale)
        c += 2
    for j in interface.tracked:
        out[c] = 0.0 if usable[j] else 1.0
        c += 1
    for i in range(len(stuck_at)):
        out[c + i] = 2.0 if finite(stuck_at[i]) else 0.0
    out[-1] = 1.0 if alarm else 0.0


@jit
def _act(interface: Interface, action: np.ndarray) -> None:
    past, bound = interface.past, interface.bound
    for i in range(len(action)):
        low, high, value = interface.low[i], interface.high[i], min(max(action[i], -1.0), 1.0)
        if interface.kind == _RATE:
            command = past.commands[i] + bound * (high - low) * np.sinh(_CURVE * value) / np.sinh(_CURVE)
        elif interface.kind == _ABSOLUTE:
            command = low + 0.5 * (high - low) * (value + 1.0)
        else:
            command = past.pi_commands[i] + bound * (high - low) * value
        past.commands[i], past.action[i] = min(max(command, low), high), value
