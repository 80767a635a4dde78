"""The monitor's context as part of a Gymnasium observation."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._monitor._in_loop import LoopMonitor
from lumen_id.diagnosis._monitor._monitor import Monitor

Signals = Callable[[Any, Any, dict[str, Any]], tuple[ArrayLike, ArrayLike, bool]]


class ContextObservation(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Appends `Context.vector` to each observation, and puts the whole context in ``info["context"]``.

    Args:
        env: An environment with a flat ``Box`` of observations.
        signals: Turns the action (None at a reset), observation and info into the monitor's commands,
            measurements and external flag, in the model's units. The default serves this package's
            environments, whose observations must then include the sensors, not normalised.
    """

    def __init__(
        self, env: gymnasium.Env, diagnoser: MonitorDesign | PathLike, *, signals: Signals | None = None
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise LumenError(f"ContextObservation takes an environment first, not a {type(env).__name__}.")
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, diagnoser=diagnoser, signals=signals, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        self.monitor = Monitor(diagnoser, feedback=True)
        self._loop = LoopMonitor(self.monitor)
        space, ports = env.observation_space, self.monitor.model.ports
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
            raise LumenError(
                "The context can be added only to a flat Box. Wrap the environment in FlattenObservation."
            )
        self._signals = signals or self._named_signals
        if signals is None:  # our environments give single precision only when they normalise
            names = list(getattr(env.unwrapped, "observation_names", ()))
            if env.unwrapped.observation_space.dtype != np.float64 or {*ports.outputs.names} - {*names}:
                raise LumenError(
                    f"The monitor needs {', '.join(ports.outputs.names)} in the plant's units. Put them in "
                    "the observation without normalising, or pass `signals` to say where they are."
                )
            self._sensors = [names.index(name) for name in ports.outputs.names]
            self._flag = [names.index("fault_flag")] if "fault_flag" in names else []
        factors, flags = len(ports.health), 2 + len(ports.outputs) + len(ports.commands)
        large, self._dtype = float(np.finfo(np.float32).max), space.dtype
        low = np.r_[space.low, np.full(factors, -large), np.zeros(factors + flags)]
        high = np.r_[space.high, np.full(2 * factors, large), np.ones(flags)]
        self.observation_space = gymnasium.spaces.Box(
            low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._loop.reset()
        return self._extended(None, observation, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._extended(action, observation, info)
        return observation, reward, terminated, truncated, info

    def _named_signals(
        self, action: Any, observation: Any, info: dict[str, Any]
    ) -> tuple[ArrayLike, ArrayLike, bool]:
        return info["commands"], observation[self._sensors], bool(observation[self._flag].any())

    def _extended(self, action: Any, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        commands, measurements, flag = self._signals(action, observation, info)
        context = self._loop.step(commands, measurements, flag=flag)
        vector = np.nan_to_num(context.vector())  # with no estimate, the flags say that nothing is usable
        return np.concatenate([observation, vector], dtype=self._dtype), info | {"context": context}
