"""The MPC's horizon problem, written out in CasADi and solved to convergence by IPOPT."""

import time
from dataclasses import replace

import casadi
import numpy as np

from lumen_id.control import MpcSettings, Task
from lumen_id.control._mpc._planner import Planner
from lumen_id.models import Channels, Network, to_casadi


class IpoptPlanner(Planner):
    """For a two-valve network without stuck valves. ``times`` collects the duration of each solver call."""

    def __init__(self, model: Network, task: Task, settings: MpcSettings, hessian: str) -> None:
        super().__init__(model, task, settings)
        self.times: list[float] = []
        grid, objective, limits, linear = (
            self.problem.moves,
            self.problem.objective,
            self.problem.bounds,
            self.problem.plan_qp,
        )
        prompt = Channels(replace(channel, delay=0) for channel in model.ports.outputs)
        step = to_casadi(Network(replace(model.ports, outputs=prompt), model.weights))
        self._order, count, slacks = step.size1_in(0), len(grid.span), len(limits.values)
        shares, slack = casadi.SX.sym("plan", count, len(grid.knots)), casadi.SX.sym("slack", slacks)
        given = [casadi.SX.sym("given", len(values)) for values in self._parameters()]
        state, offsets, references, weights, last = given
        health, tracked = model.ports.health.array("nominal"), len(objective.weights)
        residuals, outputs = [], []
        for t, (left, share) in enumerate(zip(grid.left.tolist(), grid.share, strict=True)):
            commands = (shares[:, left] * (1 - share) + shares[:, left + 1] * share) * grid.span
            state, measured = step(state, casadi.vertcat(commands, health))
            outputs.append((measured + offsets)[objective.watched.tolist()])
            residuals.append(weights * (outputs[t][:tracked] - references[t * tracked : (t + 1) * tracked]))
        gaps = np.repeat(np.diff(grid.knots, prepend=-1), count)
        moves = casadi.vec(shares - casadi.horzcat(last, shares[:, :-1]))
        size = self.state.plan.size
        residuals += [moves * np.sqrt(grid.weight / gaps), slack * np.sqrt(linear.hessian.diagonal()[size:])]
        residual = casadi.vertcat(*residuals)
        excess = [
            limits.scales[b] * (outputs[t][int(limits.places[b])] - limits.values[b])
            for b in range(slacks)
            for t in limits.checks
        ]
        softened = (
            casadi.vertcat(*excess) + casadi.sparsify(casadi.DM(linear.matrix[: len(excess), size:])) @ slack
        )
        problem = {
            "x": casadi.vertcat(casadi.vec(shares), slack),
            "p": casadi.vertcat(*given),
            "f": casadi.sumsqr(residual) / 2 + casadi.dot(linear.gradient[size:], slack),
            "g": casadi.vertcat(softened, moves),
        }
        warm = {
            "warm_start_init_point": "yes",
            "warm_start_bound_push": 1e-8,
            "warm_start_mult_bound_push": 1e-8,
        }
        options = {"print_time": False, "calc_lam_p": False}
        options["ipopt"] = {"print_level": 0, "sb": "yes", "tol": 1e-5, "mu_init": 1e-6, **warm}
        if hessian == "gauss-newton":
            slopes, factor = casadi.jacobian(residual, problem["x"]), casadi.SX.sym("factor")
            arguments = [
                problem["x"],
                problem["p"],
                factor,
                casadi.SX.sym("multipliers", problem["g"].shape[0]),
            ]
            options["hess_lag"] = casadi.Function(
                "hessian", arguments, [casadi.triu(factor * slopes.T @ slopes)]
            )
        self._solver, rates = (
            casadi.nlpsol("mpc", "ipopt", problem, options),
            gaps * np.resize(grid.rate, size),
        )
        bounds = {
            "lbx": np.r_[np.resize(grid.low / grid.span, size), np.zeros(slacks)],
            "ubx": np.r_[np.resize(grid.high / grid.span, size), np.full(slacks, np.inf)],
            "lbg": np.r_[np.full(len(excess), -np.inf), -rates],
            "ubg": np.r_[np.zeros(len(excess)), rates],
        }
        self._arguments = {name: casadi.DM(values) for name, values in bounds.items()}

    def _parameters(self) -> list[np.ndarray]:
        weights, last = np.sqrt(self.problem.scratch.weights), self.state.commands / self.problem.moves.span
        return [
            self.state.estimate[: self._order],
            self.state.offsets,
            self.problem.scratch.references.ravel(),
            weights,
            last,
        ]

    def _solve_plan(self) -> np.ndarray:
        guess = np.r_[
            (self.state.plan / self.problem.moves.span).ravel(), np.zeros(len(self.problem.bounds.values))
        ]
        point, parameters = casadi.DM(guess), casadi.DM(np.concatenate(self._parameters()))
        start = time.thread_time()
        solution = self._solver(x0=point, p=parameters, **self._arguments)
        self.times.append(time.thread_time() - start)
        self._arguments |= {"lam_x0": solution["lam_x"], "lam_g0": solution["lam_g"]}
        return solution["x"].full().ravel() - guess
