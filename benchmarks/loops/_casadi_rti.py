"""The MPC's horizon problem as a real-time iteration in CasADi: generated C, condensing, and DAQP."""

import subprocess
import time
from dataclasses import replace
from pathlib import Path

import casadi
import numpy as np

from lumen_id.control import MpcSettings, Task
from lumen_id.control._mpc._kernels import planned
from lumen_id.control._mpc._planner import Planner
from lumen_id.models import Channels, Network, to_casadi

COMPILER = "gcc -O3 -march=native -ffast-math -fPIC"


def _stage(planner: Planner) -> casadi.Function:
    """One predicted sample. It carries the state, its sensitivity, and the cost's Hessian and gradient."""
    model, objective, (knots, count) = planner.model, planner.problem.objective, planner.state.plan.shape
    prompt, outputs = (
        Channels(replace(channel, delay=0) for channel in own)
        for own in (model.ports.commands, model.ports.outputs)
    )
    step = to_casadi(Network(replace(model.ports, commands=prompt, outputs=outputs), model.weights))
    n, size, tracked, symbol = model.order, knots * count, len(objective.weights), casadi.SX.sym
    state, sensitivity = symbol("x", n), symbol("S", n, size)
    hessian, gradient = symbol("H", casadi.Sparsity.lower(size)), symbol("g", size)
    commands, shares = symbol("u", count), symbol("shares", size)
    references, weights = symbol("r", tracked), symbol("w", tracked)
    following, measured = step(state, casadi.vertcat(commands, model.ports.health.array("nominal")))
    result = casadi.vertcat(following, measured[objective.watched.tolist()])
    by_plan = casadi.horzcat(*(casadi.diag(own) for own in casadi.vertsplit(shares, count)))
    slopes = casadi.jacobian(result, casadi.vertcat(state, commands)) @ casadi.vertcat(sensitivity, by_plan)
    weighted = slopes[n : n + tracked, :].T @ casadi.diag(weights)
    carried = [
        following,
        slopes[:n, :],
        hessian + casadi.tril(weighted @ slopes[n : n + tracked, :]),
        gradient + weighted @ (result[n : n + tracked] - references),
    ]
    arguments = [state, sensitivity, hessian, gradient, commands, shares, references, weights]
    return casadi.Function("stage", arguments, [*carried, result[n:], slopes[n:, :].T], {"cse": True})


class CasadiPlanner(Planner):
    """For a network without stuck valves. ``times`` has each step's time in the generated C and in DAQP.

    The target, the bounds and the cost of moves are ours, and are not timed.
    """

    def __init__(self, model: Network, task: Task, settings: MpcSettings, folder: Path) -> None:
        super().__init__(model, task, settings)
        self.times: list[float] = []
        horizon = _stage(self).mapaccum("horizon", self.steps, 4, {"base": -1})
        generator = casadi.CodeGenerator("horizon.c")
        generator.add(horizon)
        generator.generate(f"{folder}/")
        for line in (f"{COMPILER} -c horizon.c", "gcc -shared horizon.o -lm -o horizon.so"):
            subprocess.run(line.split(), cwd=folder, check=True)
        self._compiled = casadi.external("horizon", str(folder / "horizon.so"))
        self._buffer, self._evaluate = self._compiled.buffer()
        self._given = [np.zeros(horizon.nnz_in(i)) for i in range(horizon.n_in())]
        self._found = [
            np.zeros((self.steps, horizon.nnz_out(i) // self.steps)) for i in range(horizon.n_out())
        ]
        for i, values in enumerate(self._given):
            self._buffer.set_arg(i, memoryview(values))
        for i, values in enumerate(self._found):
            self._buffer.set_res(i, memoryview(values.reshape(-1)))
        moves, shares = self.problem.moves, self._given[5].reshape(self.steps, *self.state.plan.shape)
        for i, delay in enumerate(moves.delays):
            for t in range(delay, self.steps):
                left, share = moves.left[t - delay], moves.share[t - delay]
                shares[t, left : left + 2, i] = np.array([1 - share, share]) * moves.span[i]

    def _solve_plan(self) -> np.ndarray | None:
        problem, state, size = self.problem, self.state, self.state.plan.size
        moves, bounds, qp = problem.moves, problem.bounds, problem.plan_qp
        offsets, tracked = state.offsets[problem.objective.watched], len(problem.scratch.weights)
        self._given[0][:] = state.estimate[: self.model.order]
        self._given[4][:] = [
            planned(problem, t, i) for t in range(self.steps) for i in range(len(moves.span))
        ]
        self._given[6][:] = (problem.scratch.references - offsets[:tracked]).ravel()
        self._given[7][:] = np.tile(problem.scratch.weights, self.steps)
        seconds = -time.thread_time()
        self._evaluate()
        seconds += time.thread_time()
        *_, hessian, gradient, outputs, slopes = self._found
        upper = np.zeros((size, size))
        upper[np.triu_indices(size)] = hessian[-1]
        qp.hessian[:size, :size] = upper + np.triu(upper, 1).T + moves.hessian
        rates = moves.weight * np.diff(state.plan, axis=0, prepend=[state.commands]) / moves.gaps[:, None]
        pull = moves.pull[:, None] * (state.plan - state.target_commands)
        qp.gradient[:size] = gradient[-1] + ((pull - np.diff(rates, axis=0, append=0)) / moves.span).ravel()
        checked = np.ix_(bounds.checks, bounds.places)
        room = bounds.scales * (bounds.values - (outputs + offsets)[checked])
        rows = bounds.scales[:, None] * slopes.reshape(self.steps, -1, size)[checked]
        qp.upper[len(qp.gradient) :][: room.size] = room.T.ravel()
        qp.matrix[: room.size, :size] = rows.swapaxes(0, 1).reshape(-1, size)
        seconds -= time.thread_time()
        change = qp.solve()
        self.times.append(seconds + time.thread_time())
        return change
