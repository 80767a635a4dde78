"""What a policy sees, and how its actions become commands. Training and service share this code."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lumen_id._arguments import number, store, whole_number
from lumen_id._compiled import finite, inline, jit
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._task._task import Task
from lumen_id.models import Channels, Kernel, Model
from lumen_id.models.internal import call_step

ACTIONS = ("rate", "absolute", "correction")
MAX_STACK = 64

# Stored policies depend on these constants. Changing one needs a new policy format.
_AHEAD = (1, 4, 12)  # samples beyond the commands' dead time at which outputs are predicted
_FINE = 0.03  # errors below this share of an output's scale are seen linearly, larger ones logarithmically
_QUICK, _SLOW = 0.25, 0.04  # the weights of a new sample in the smoothed reading and the smoothed error
_CURVE = 3.0  # a rate action a moves by sinh(3 a) / sinh(3), which resolves small moves finely
_REACH = 6.0  # standardised values are clipped here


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


class Interface:
    """One episode's memory between a plant and a policy's network.

    Args:
        model: The model that contexts refer to, if the design uses them.
        pi: The controller that a correction adds to.

    Attributes:
        commands: The last ones given.
        width: The length of an observation.
    """

    def __init__(
        self, design: PolicyDesign, task: Task, sensors: Channels, model: Model | None, pi: Any = None
    ) -> None:
        for name in task.tracked:
            check_choice("tracked sensor", name, sensors.names)
        self._pi, self._model = pi, model if design.context else None
        self._kind, self._bound = ACTIONS.index(design.action), float(design.bound)
        self._tracked = np.array([sensors.names.index(name) for name in task.tracked], np.int64)
        self._sensors = np.array([sensors.array("nominal"), sensors.array("scale")])
        self._bounds = np.array([task.low, task.high])
        # The rows are the last commands, the last action, and the PI's commands.
        self._actuator = np.zeros((3, len(task.commands)))
        self.commands = self._actuator[0]
        # The rows are the last set point, its last change, the smoothed reading and the smoothed error.
        self._memory, self._held = np.zeros((4, len(task.tracked))), np.zeros(len(sensors))
        frame = len(sensors) + 5 * len(task.tracked) + (2 + (pi is not None)) * len(task.commands)
        self._frames = np.zeros((design.stack, frame))
        self.width = self._frames.size
        if self._model is not None:
            self._prepare_context(self._model, task)
        self.reset((task.low + task.high) / 2)

    def _prepare_context(self, model: Model, task: Task) -> None:
        ports, names = model.ports, model.ports.outputs.names
        limited = [names.index(limit.name) for limit in task.enforced if limit.name in names]
        self._limited = np.array([j for j in dict.fromkeys(limited) if j not in self._tracked], np.int64)
        self._context_sizes = (int(model.delay_lines[-1]), len(ports.health), len(names))
        self._delays = ports.commands.delays
        self._ahead = self._delays.max() + np.array(_AHEAD, np.int64)
        self._health = np.array([ports.health.array("nominal"), ports.health.array("scale")])
        self._kernel = tuple(model.kernel)  # numba types a plain tuple many times faster than a named one
        self._work = np.zeros(2 * model.order + len(ports.inputs) + len(names) + model.kernel.work_size)
        self.width += (len(_AHEAD) + 1) * len(task.tracked) + len(self._limited)
        self.width += 2 * len(ports.health) + len(ports.commands) + 1

    def reset(self, commands: np.ndarray) -> None:
        """Start an episode, or take over, from the ``commands`` now applied."""
        self._actuator[0], self._actuator[1], self._actuator[2] = commands, 0.0, commands
        self._held[:], self._first = self._sensors[0], True
        if self._pi is not None:
            self._pi.reset(self.commands.copy())

    def check(self, context: Any) -> None:
        if (len(context.state), len(context.health), len(context.outputs)) != self._context_sizes:
            raise LumenError("This context is not from the policy's own diagnoser. Pass that one's, or None.")

    def observe(self, readings: np.ndarray, setpoint: np.ndarray, context: Any, out: np.ndarray) -> None:
        """Take in a sample, and write the observation to ``out``. A context comes with its own ``readings``."""
        outputs = readings
        if self._model is not None:
            outputs = context.outputs
            _describe_context(
                self._kernel,
                (context.state, context.offsets, context.health, context.health_std, context.stuck_at),
                (self._delays, self._ahead, self._tracked, self._limited),
                self._sensors,
                self._health,
                context.usable_sensors,
                context.alarm,
                setpoint,
                self.commands,
                self._work,
                out[self._frames.size :],
            )
        if self._pi is not None:
            self._actuator[2] = self._pi.step(readings, setpoint, None)
        _describe_sample(
            (outputs, readings, setpoint, self._held),
            (self._sensors, self._bounds, self._actuator, self._memory, self._frames),
            self._tracked,
            self._first,
            out,
        )
        self._first = False

    def act(self, action: np.ndarray) -> np.ndarray:
        """The commands for an action from -1 to 1. The next call overwrites them."""
        _act(self._kind, self._bound, self._bounds, action, self._actuator)
        return self.commands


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
    vectors: tuple, tables: tuple, tracked: np.ndarray, first: bool, out: np.ndarray
) -> None:
    """Push this sample onto the stack, and copy the stack out. A missing reading keeps its last value."""
    outputs, readings, setpoint, held = vectors
    sensors, bounds, actuator, memory, frames = tables
    for row in range(len(frames) - 1, 0, -1):
        for c in range(frames.shape[1]):
            frames[row, c] = frames[row - 1, c]
    for j in range(len(held)):
        if finite(outputs[j]):
            held[j] = outputs[j]
        frames[0, j] = _standard(held[j], sensors[0, j], sensors[1, j])
    c = len(held)
    for t in range(len(tracked)):
        j, target = tracked[t], setpoint[t]
        reading, scale = readings[j] if finite(readings[j]) else held[j], sensors[1, j]
        if first:
            memory[0, t], memory[1, t], memory[2, t], memory[3, t] = target, 0.0, reading, 0.0
        # Two changes of one sign make a ramp. One alone is a step, which will not go on.
        change, before = target - memory[0, t], memory[1, t]
        slope = 0.0 if change * before <= 0.0 else change if abs(change) < abs(before) else before
        memory[0, t], memory[1, t] = target, change
        memory[2, t] += _QUICK * (reading - memory[2, t])
        memory[3, t] += _SLOW * (_clipped(target - reading, scale) - memory[3, t])
        frames[0, c] = _standard(target, sensors[0, j], scale)
        frames[0, c + 1] = _compressed(target - held[j], scale)
        frames[0, c + 2] = _compressed(target - memory[2, t], scale)
        frames[0, c + 3] = _compressed(memory[3, t], scale)
        frames[0, c + 4] = _compressed(10.0 * slope, scale)
        c += 5
    count = bounds.shape[1]
    for i in range(count):
        middle, half = 0.5 * (bounds[0, i] + bounds[1, i]), 0.5 * (bounds[1, i] - bounds[0, i])
        frames[0, c + i], frames[0, c + count + i] = 2.0 * (actuator[0, i] - middle) / half, actuator[1, i]
        if c + 2 * count < frames.shape[1]:
            frames[0, c + 2 * count + i] = _compressed(actuator[2, i] - actuator[0, i], half)
    for row in range(len(frames)):
        for c in range(frames.shape[1]):
            if first:
                frames[row, c] = frames[0, c]
            out[row * frames.shape[1] + c] = frames[row, c]


@jit
def _describe_context(
    fields: tuple,
    estimates: tuple,
    indices: tuple,
    sensors: np.ndarray,
    factors: np.ndarray,
    usable: np.ndarray,
    alarm: bool,
    setpoint: np.ndarray,
    commands: np.ndarray,
    space: np.ndarray,
    out: np.ndarray,
) -> None:
    """The errors and limited outputs to come if the commands are held, then health and the fault flags."""
    kernel = Kernel(*fields)
    state, offsets, health, health_std, stuck_at = estimates
    delays, ahead, tracked, limited = indices
    n, count = kernel.n_states, len(commands)
    edge = n + kernel.n_inputs
    z, values, work = space[:edge], space[edge:], space[edge + n + kernel.n_outputs :]
    for i in range(n):
        z[i] = state[i]
    for i in range(len(health)):
        z[n + count + i] = health[i]
    c = reached = 0
    for step in range(ahead[-1] + 1):
        line = n
        for i in range(count):
            line += delays[i]
            pending = state[line - 1 - step] if step < delays[i] else commands[i]
            z[n + i] = stuck_at[i] if finite(stuck_at[i]) else pending
        call_step(kernel.address, kernel.parameters, kernel.layout, z, values, work, work, 0)
        for i in range(n):
            z[i] = values[i]
        if step == ahead[reached]:
            reached += 1
            for t in range(len(tracked)):
                j = tracked[t]
                out[c] = _compressed(setpoint[t] - values[n + j] - offsets[j], sensors[1, j])
                c += 1
    for j in limited:
        out[c] = _standard(values[n + j] + offsets[j], sensors[0, j], sensors[1, j])
        c += 1
    for i in range(len(health)):
        out[c] = 0.5 * _standard(health[i], factors[0, i], factors[1, i])
        out[c + 1] = _standard(health_std[i], 0.0, factors[1, i])
        c += 2
    for j in tracked:
        out[c] = 0.0 if usable[j] else 1.0
        c += 1
    for i in range(count):
        out[c + i] = 2.0 if finite(stuck_at[i]) else 0.0
    out[c + count] = 1.0 if alarm else 0.0


@jit
def _act(kind: int, bound: float, bounds: np.ndarray, action: np.ndarray, actuator: np.ndarray) -> None:
    for i in range(len(action)):
        low, high, value = bounds[0, i], bounds[1, i], min(max(action[i], -1.0), 1.0)
        if kind == 0:
            command = actuator[0, i] + bound * (high - low) * np.sinh(_CURVE * value) / np.sinh(_CURVE)
        elif kind == 1:
            command = low + 0.5 * (high - low) * (value + 1.0)
        else:
            command = actuator[2, i] + bound * (high - low) * value
        actuator[0, i], actuator[1, i] = min(max(command, low), high), value
