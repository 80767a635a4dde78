"""The optimiser that every MPC shares: a steady-state target, then one Gauss-Newton step on the plan."""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import instance
from lumen_id.control._mpc._kernels import apply_plan, pose_plan, pose_target
from lumen_id.control._mpc._problem import MpcProblem
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._task._task import Task
from lumen_id.models import Kernel, Model

_PATIENCE = 3  # failed solves in a row for which the last plan is followed


class Planner:
    """Plans the commands from an estimate and a set point, by the real-time iteration scheme.

    Args:
        scenarios: How many courses of health it predicts. It takes their mean cost, and the worst's limits.
        preview: Whether a scenario gives the health at each predicted sample, and not one for all.
        smooth: A smoother stand-in for the model's kernel, to take Jacobians from.

    Attributes:
        steps: How many samples it predicts.
        failures: How many samples since the reset had no solution.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: MpcSettings | None = None,
        *,
        scenarios: int = 1,
        preview: bool = False,
        smooth: Kernel | None = None,
    ) -> None:
        settings = instance("The MPC's settings", settings or MpcSettings(), MpcSettings)
        self.model, self.problem = model, MpcProblem(model, task, settings, scenarios, preview, smooth)
        self.state, self.steps = self.problem.state, self.problem.moves.steps
        self.reset(self.problem.middle[model.order :][: len(task.commands)])

    def reset(self, commands: np.ndarray) -> None:
        """Start from holding ``commands``, with nominal health and no offsets."""
        state, moves = self.state, self.problem.moves
        state.clear()
        state.plan[:] = state.commands[:] = np.clip(commands, moves.low, moves.high)
        state.health[:] = self.model.ports.health.array("nominal")
        self.failures = self._failing = 0

    def set_estimate(self, state: ArrayLike, offsets: ArrayLike = 0.0) -> None:
        """Take the model's delay-augmented state, and what each output has beyond the model's."""
        self.state.estimate[:], self.state.offsets[:] = state, offsets

    def set_faults(self, health: ArrayLike, stuck_at: ArrayLike, free_for: np.ndarray | None = None) -> None:
        """Take the health, where each command is stuck or NaN, and the samples until the others stick."""
        self.state.health[:], self.state.stuck_at[:] = health, stuck_at
        if free_for is not None:
            self.state.free_for[:] = free_for

    def set_future(self, setpoints: np.ndarray | tuple[()]) -> None:
        """Take the set points of the next samples, as rows. The last is taken to hold. There may be none."""
        self.state.foreseen = count = min(len(setpoints), self.steps)
        if count:
            self.state.future[:count] = setpoints[:count]

    def set_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        """Keep the commands within these bounds from now on."""
        self.problem.moves.low[:], self.problem.moves.high[:] = low, high

    def step(self, setpoint: ArrayLike) -> bool:
        """Work out the next ``state.commands``, and say whether they come from a successful solve."""
        problem, state = self.problem, self.state
        state.setpoint[:] = setpoint
        if self._failing or not state.started:
            state.target_state[:] = state.estimate[: self.model.order]
            state.target_commands[:] = state.commands
        pose_target(problem)
        target_move = problem.target_qp.solve()
        posed = pose_plan(problem, np.zeros(len(state.commands)) if target_move is None else target_move)
        change = self._solve_plan() if posed else None
        self._failing = self._failing + 1 if change is None else 0
        apply_plan(problem, self._fall_back() if change is None else change)
        return not self._failing

    def _solve_plan(self) -> np.ndarray | None:
        return self.problem.plan_qp.solve()

    def _fall_back(self) -> np.ndarray:
        """No change to the plan: the last good one is followed for a few samples, and then it holds."""
        state, self.failures = self.state, self.failures + 1
        state.final_error[:] = state.loss = 0.0
        if self._failing > _PATIENCE:
            state.plan[:] = state.commands
        return np.zeros(state.plan.size)
