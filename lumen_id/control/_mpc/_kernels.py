"""The compiled parts of an MPC step, in the order in which they run.

Both programs are linearised about the last solution. Their variables are the change of each command as a
share of its range, followed by one slack per bound.
"""

import numpy as np

from lumen_id._compiled import add_combination, finite, inline, jit, solve
from lumen_id.control._mpc._problem import LANES, UNBOUNDED, MpcProblem
from lumen_id.control._mpc._settings import YIELD
from lumen_id.control._task._references import ramp_slope
from lumen_id.models.internal import evaluate

_TARGET_REACH = 0.05  # the most that a target's command moves per sample, as a share of its range
_TARGET_DAMPING = 0.02  # the cost of such a move
_TARGET_RANGE = 20.0  # state scales from the estimate, beyond which a target's state starts afresh
_LINEAR_RANGE = 0.5  # root mean square of the state's move, in scales, after which it takes a new Jacobian
_SLOPES, _PERSISTENT = 20, 0.5  # over so many slopes, a mean share of this much must have gone on
_LEAK = 1e-6  # per sample. It gives a model that integrates a finite static gain
_CAUTION = 5e-5  # the cost per squared standard deviation from the training data's commands
_LEAST_VARIANCE = 1e-4  # of those commands, in squared shares of their range


@inline
def _clear(values: np.ndarray) -> None:
    for i in range(values.size):
        values.flat[i] = 0.0


@jit
def _extrapolate(mpc: MpcProblem) -> None:
    """Take the set points that are foreseen. Without any, continue a ramp up to the edge of its range.

    A set point that wanders at random has slopes too, but they do not go on. Those are not continued.
    """
    state, references = mpc.state, mpc.scratch.references
    for j, now in enumerate(state.setpoint):
        change = now - state.last_setpoint[j] if state.started else 0.0
        if state.slope[j]:
            state.persistence[j] += (
                min(max(change / state.slope[j], -1.0), 1.0) - state.persistence[j]
            ) / _SLOPES
        state.slope[j] = ramp_slope(change, state.last_change[j])
        slope = state.slope[j] if state.persistence[j] > _PERSISTENT else 0.0
        state.last_setpoint[j], state.last_change[j] = now, change
        low, high = min(mpc.objective.low[j], now), max(mpc.objective.high[j], now)
        for t in range(len(references)):
            if t and state.foreseen:
                references[t, j] = state.future[min(t, state.foreseen) - 1, j]
            else:
                references[t, j] = min(max(now + slope * t, low), high)
    state.started = True


@jit
def _find_static_gain(mpc: MpcProblem) -> None:
    """Linearise at the target: the gain ``C (I - A)⁻¹ B + D``, and Newton's step to rest without a move."""
    state, scratch, span, watched = mpc.state, mpc.scratch, mpc.moves.span, mpc.objective.watched
    z, out, jacobian, column, health = scratch.z, scratch.out, scratch.jacobian, scratch.column, state.health
    n, count = len(column), len(span)
    for i in range(n + count):
        z[i] = state.target_state[i] if i < n else state.target_commands[i - n]
    for i in range(health.shape[2]):
        z[n + count + i] = 0.0
        for scenario in range(len(health)):
            z[n + count + i] += health[scenario, -1, i] / len(health)
    evaluate(mpc.smooth_kernel, z, out, jacobian, scratch.work, True)
    for i in range(count + 1):
        result = scratch.static_gain[i] if i < count else scratch.settled
        for r in range(n):
            column[r] = jacobian[r, n + i] * span[i] if i < count else out[r] - z[r]
            for c in range(n):
                scratch.square[r, c] = -jacobian[r, c]
            scratch.square[r, r] += 1.0 + _LEAK
        solve(scratch.square, column)
        for r in range(n):
            result[r] = column[r]
        for place, j in enumerate(watched):
            total = jacobian[n + j, n + i] * span[i] if i < count else out[n + j] + state.offsets[j]
            for c in range(n):
                total += jacobian[n + j, c] * column[c]
            result[n + place] = total


@jit
def _keep_to_training_region(mpc: MpcProblem) -> None:
    """Draw the target to the commands that the training data used near this set point (kernel regression).

    Spare commands would otherwise wander to wherever the model's errors promise the most.
    """
    objective, state, closeness, total = mpc.objective, mpc.state, mpc.scratch.closeness, 0.0
    for k in range(len(closeness)):
        closeness[k] = 1.0
    for j, bandwidth in enumerate(objective.bandwidth):
        for k in range(len(closeness)):
            closeness[k] += ((objective.training_outputs[j, k] - state.setpoint[j]) / bandwidth) ** 2
    for k in range(len(closeness)):
        closeness[k] = 1.0 / closeness[k] ** 4  # the rational quadratic kernel
        total += closeness[k]
    for i in range(len(state.commands) if total > 0.0 else 0):
        mean = square = 0.0
        for k in range(len(closeness)):
            away = (state.target_commands[i] - objective.training_commands[i, k]) / mpc.moves.span[i]
            mean += closeness[k] * away / total
            square += closeness[k] * away * away / total
        weight = _CAUTION / (square - mean * mean + _LEAST_VARIANCE)
        mpc.target_qp.hessian[i, i] += weight
        mpc.target_qp.gradient[i] += weight * mean


@jit
def pose_target(mpc: MpcProblem) -> None:
    """The quadratic program for the steady state: limits first, then set points, then economy."""
    state, moves, objective, bounds, qp = mpc.state, mpc.moves, mpc.objective, mpc.bounds, mpc.target_qp
    gain, settled, target = mpc.scratch.static_gain, mpc.scratch.settled, state.target_commands
    n, count = len(state.target_state), len(target)
    _extrapolate(mpc)
    for i, stuck_at in enumerate(state.stuck_at):  # a valve that was taken for stuck may be left anywhere
        target[i] = stuck_at if finite(stuck_at) else min(max(target[i], moves.low[i]), moves.high[i])
    _find_static_gain(mpc)
    for i in range(count):
        qp.gradient[i] = objective.economy * gain[i, -1]
        for k in range(count):
            qp.hessian[i, k] = _TARGET_DAMPING * (i == k)
        for j, setpoint in enumerate(state.setpoint):
            weight = objective.target_weights[j] * gain[i, n + j]
            qp.gradient[i] += weight * (settled[n + j] - setpoint)
            for k in range(count):
                qp.hessian[i, k] += weight * gain[k, n + j]
        reach = 0.0 if finite(state.stuck_at[i]) else _TARGET_REACH
        qp.upper[i] = min(max((moves.high[i] - target[i]) / moves.span[i], -reach), reach)
        qp.lower[i] = min(max((moves.low[i] - target[i]) / moves.span[i], -reach), reach)
    _keep_to_training_region(mpc)
    for row, place in enumerate(bounds.places):
        for i in range(count):
            qp.matrix[row, i] = bounds.scales[row] * gain[i, n + place]
        qp.upper[len(qp.gradient) + row] = bounds.scales[row] * (bounds.values[row] - settled[n + place])


@jit
def _accept_target(mpc: MpcProblem, solution: np.ndarray) -> None:
    """Move the steady state by ``solution``, and set each set point's weight by whether all can be met."""
    state, objective, settled, scale = mpc.state, mpc.objective, mpc.scratch.settled, mpc.state_scale
    n, count, size, free, travelling = len(scale), len(state.commands), 1.0, 0, False
    for r in range(len(settled)):
        for i in range(count):
            settled[r] += mpc.scratch.static_gain[i, r] * solution[i]
        if r < n:
            size = max(size, abs(settled[r]) / scale[r])
    for r in range(n):
        moved, now = state.target_state[r] + settled[r] / size, state.estimate[r]
        state.target_state[r] = moved if abs(moved - now) < _TARGET_RANGE * scale[r] else now
    for i in range(count):
        state.target_commands[i] += solution[i] * mpc.moves.span[i]
        free += not finite(state.stuck_at[i])
        travelling |= abs(solution[i]) > 0.999 * _TARGET_REACH
    at_rest = ahead = 0.0
    for j, setpoint in enumerate(state.setpoint):
        tolerance = objective.tolerance * (objective.units[j] or abs(setpoint) + 1e-300)
        at_rest = max(at_rest, abs(settled[n + j] - setpoint) / tolerance)
        ahead = max(ahead, abs(state.final_error[j]) / tolerance)
    if travelling:  # a target that is still on its way proves no new loss
        at_rest = min(at_rest, state.loss)
    state.loss = UNBOUNDED if free < min(len(state.setpoint), count) else min(at_rest, ahead)
    share = max(1.0 / (1.0 + state.loss * state.loss), YIELD)
    for j, weight in enumerate(objective.weights):
        mpc.scratch.weights[j] = weight * (share if objective.yielding[j] else 1.0)


@inline
def _has_left(mpc: MpcProblem) -> bool:
    """Whether the predicted state is too far from the last linearisation for its Jacobian to hold."""
    scratch, total = mpc.scratch, 0.0
    for i, scale in enumerate(mpc.state_scale):
        total += ((scratch.z[i] - scratch.linearised_at[i]) / scale) ** 2
    return total > _LINEAR_RANGE**2 * len(mpc.state_scale)


@inline
def _between_knots(mpc: MpcProblem, t: int, i: int) -> tuple[int, float]:
    """Where in the plan the command is that acts at predicted sample ``t``: a knot, and the share to the next."""
    sent = min(t - mpc.moves.delays[i], mpc.state.free_for[i] - 1)
    return mpc.moves.left[sent], mpc.moves.share[sent]


@inline
def planned(mpc: MpcProblem, t: int, i: int) -> float:
    """The value of command ``i`` that acts at predicted sample ``t``."""
    state = mpc.state
    if finite(state.stuck_at[i]):
        return state.stuck_at[i]
    if t < mpc.moves.delays[i]:  # it was given already, and waits in its delay line
        return state.estimate[mpc.moves.delay_lines[i + 1] - 1 - t]
    k, share = _between_knots(mpc, t, i)
    return state.plan[k, i] + share * (state.plan[k + 1, i] - state.plan[k, i])


@jit
def _predict(mpc: MpcProblem, scenario: int) -> None:
    """Simulate the plan under one scenario of health, with the watched outputs' forward sensitivities."""
    state, scratch, moves, watched = mpc.state, mpc.scratch, mpc.moves, mpc.objective.watched
    z, out, jacobian, plan, health = scratch.z, scratch.out, scratch.jacobian, state.plan, state.health
    present, following, sensitivity = scratch.z_sensitivity, scratch.next_sensitivity, scratch.sensitivity
    n, count, width, columns, used = len(following), plan.shape[1], present.shape[1], len(z), 0
    _clear(present)
    _clear(sensitivity)
    for i in range(n):
        z[i] = state.estimate[i]
    for t in range(len(sensitivity)):
        for i in range(count):
            for c in range(used):
                present[n + i, c] = 0.0
            z[n + i] = planned(mpc, t, i)
            if t >= moves.delays[i] and not finite(state.stuck_at[i]):
                k, share = _between_knots(mpc, t, i)
                present[n + i, k * count + i] = (1.0 - share) * moves.span[i]
                present[n + i, (k + 1) * count + i] = share * moves.span[i]
                used = max(used, (k + 2) * count)
        for i in range(health.shape[2]):
            z[n + count + i] = health[scenario, min(t, health.shape[1] - 1), i]
        if moves.linearised[t] or _has_left(mpc):
            for i in range(n):
                scratch.linearised_at[i] = z[i]
            evaluate(mpc.smooth_kernel, z, out, jacobian, scratch.work, True)
        evaluate(mpc.kernel, z, out, jacobian, scratch.work, False)
        for place, j in enumerate(watched):
            scratch.predicted[t, place] = out[n + j] + state.offsets[j]
        _clear(following)
        for c in range(0, used, LANES):
            for r in range(n):
                at, row = r * width + c, r * columns
                add_combination(LANES, following, at, jacobian, row, n + count, present, c, width)
            for place, j in enumerate(watched):
                at, row = (t * len(watched) + place) * width + c, (n + j) * columns
                add_combination(LANES, sensitivity, at, jacobian, row, n + count, present, c, width)
        for r in range(n):
            z[r] = out[r]
            for c in range(width):
                present[r, c] = following[r, c]


@jit
def _add_tracking(mpc: MpcProblem) -> None:
    """Add one scenario's share of the squared errors: their gradient, and their Gauss-Newton Hessian."""
    scratch, scenarios = mpc.scratch, len(mpc.state.health)
    sensitivity, weighted, curvature = scratch.sensitivity, scratch.weighted, scratch.curvature
    steps, watched, width = sensitivity.shape
    for j in range(len(scratch.weights)):
        weight, stride = scratch.weights[j] / scenarios, watched * width
        for a in range(mpc.state.plan.size):
            total = 0.0
            for t in range(steps):
                weighted[t] = weight * sensitivity[t, j, a]
                total += weighted[t] * (scratch.predicted[t, j] - scratch.references[t, j])
            mpc.plan_qp.gradient[a] += total
            for c in range(0, a + 1, LANES):
                at, start = a * width + c, j * width + c
                add_combination(LANES, curvature, at, weighted, 0, steps, sensitivity, start, stride)
        mpc.state.final_error[j] += (scratch.predicted[-1, j] - scratch.references[-1, j]) / scenarios


@jit
def _add_limits(mpc: MpcProblem) -> None:
    """For each bound and checked sample, keep the constraint of whichever scenario comes closest."""
    bounds, scratch, qp = mpc.bounds, mpc.scratch, mpc.plan_qp
    for bound, place in enumerate(bounds.places):
        for k, t in enumerate(bounds.checks):
            row, scale = bound * len(bounds.checks) + k, bounds.scales[bound]
            room = scale * (bounds.values[bound] - scratch.predicted[t, place])
            if not room >= qp.upper[len(qp.gradient) + row]:
                qp.upper[len(qp.gradient) + row] = room
                for a in range(mpc.state.plan.size):
                    qp.matrix[row, a] = scale * scratch.sensitivity[t, place, a]


@jit
def pose_plan(mpc: MpcProblem, target_solution: np.ndarray) -> bool:
    """The quadratic program over the horizon. Returns whether its numbers are finite."""
    _accept_target(mpc, target_solution)
    state, moves, qp = mpc.state, mpc.moves, mpc.plan_qp
    plan, gradient, upper, lower, count = state.plan, qp.gradient, qp.upper, qp.lower, len(state.commands)
    first_rate = len(gradient) + len(mpc.bounds.values) * len(mpc.bounds.checks)
    for k, gap in enumerate(moves.gaps):
        for i, span in enumerate(moves.span):
            a, move = k * count + i, (plan[k, i] - (plan[k - 1, i] if k else state.commands[i])) / span
            pull = moves.pull[k] * (plan[k, i] - state.target_commands[i]) / span
            gradient[a] = moves.weight * move / gap + pull
            upper[a], lower[a] = (moves.high[i] - plan[k, i]) / span, (moves.low[i] - plan[k, i]) / span
            if k:
                gradient[a - count] -= moves.weight * move / gap
            if finite(state.stuck_at[i]):
                upper[a] = lower[a] = -move if k == 0 else lower[a - count] - move
            if first_rate < len(upper):
                most = gap * moves.rate[i]
                upper[first_rate + a], lower[first_rate + a] = most - move, -most - move
    for row in range(len(gradient), first_rate):
        upper[row] = UNBOUNDED
    _clear(state.final_error)
    _clear(mpc.scratch.curvature)
    for scenario in range(len(state.health)):
        _predict(mpc, scenario)
        _add_tracking(mpc)
        _add_limits(mpc)
    total = 0.0
    for a in range(plan.size):
        for c in range(a + 1):
            qp.hessian[a, c] = qp.hessian[c, a] = mpc.scratch.curvature[a, c] + moves.hessian[a, c]
        total += qp.hessian[a, a] + gradient[a]
    for row in range(len(gradient), first_rate):
        total += upper[row]
    return finite(total)


@jit
def apply_plan(mpc: MpcProblem, solution: np.ndarray) -> None:
    """Move the plan by ``solution``, take its first commands, and shift it by a sample."""
    moves, plan, commands = mpc.moves, mpc.state.plan, mpc.state.commands
    for i, span in enumerate(moves.span):
        for k in range(len(plan)):
            moved = plan[k, i] + solution[k * len(commands) + i] * span
            plan[k, i] = min(max(moved, moves.low[i]), moves.high[i])
        reach = moves.rate[i] * span
        commands[i] = min(max(plan[0, i], commands[i] - reach), commands[i] + reach)
        for k in range(len(plan) - 1):
            plan[k, i] += (plan[k + 1, i] - plan[k, i]) / moves.gaps[k + 1]
