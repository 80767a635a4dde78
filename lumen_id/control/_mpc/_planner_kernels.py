"""The compiled parts of an MPC step. ``p`` is the handle of a `Planner`, which describes the fields.

Both problems are linearised about the last solution. Their variables are the change of each command as a
share of its range, followed by one slack per bound.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import add_combination, finite, inline, jit, solve
from lumen_id.models.internal import evaluate

LANES = 8
UNBOUNDED = 1e30
_TARGET_REACH = 0.05  # the most that a target's command moves per sample, as a share of its range
_TARGET_DAMPING = 0.02
YIELD = 2e-3  # the weight of a set point that has to give way, relative to its own


@inline
def _clear(matrix: np.ndarray) -> None:
    for r in range(matrix.shape[0]):
        for c in range(matrix.shape[1]):
            matrix[r, c] = 0.0


@jit
def _extrapolate(p: Any) -> None:
    """Continue each set point at its slope, if two samples in a row agree on one. A step has none."""
    history, references = p.history, p.references
    for j in range(len(p.setpoint)):
        now = p.setpoint[j]
        if p.counts[0] == 0:
            history[0, j] = history[1, j] = now
        latest, earlier = now - history[0, j], history[0, j] - history[1, j]
        slope = 0.0 if latest * earlier <= 0.0 else latest if abs(latest) < abs(earlier) else earlier
        history[1, j], history[0, j] = history[0, j], now
        low, high = min(p.box[0, j], now), max(p.box[1, j], now)
        for t in range(len(references)):
            references[t, j] = min(max(now + slope * t, low), high)
    p.counts[0] += 1


@jit
def _stay_familiar(p: Any) -> None:
    """Draw the target to the commands that the training data used near this set point.

    Spare commands would otherwise wander to wherever the model's errors promise the most.
    """
    hessian, gradient, _, _, _ = p.target_problem
    familiar, closeness, tracked, total = p.familiar, p.closeness, len(p.setpoint), 0.0
    for k in range(len(closeness)):
        closeness[k] = 1.0
    for j in range(tracked):
        for k in range(len(closeness)):
            closeness[k] += ((familiar[j, k] - p.history[0, j]) * p.sharpness[j]) ** 2
    for k in range(len(closeness)):
        closeness[k] = 1.0 / closeness[k] ** 4
        total += closeness[k]
    for i in range(len(p.last) if total > 0.0 else 0):
        mean = square = 0.0
        for k in range(len(closeness)):
            away = (p.rest[p.kernel.n_states + i] - familiar[tracked + i, k]) / p.span[i]
            mean += closeness[k] * away / total
            square += closeness[k] * away * away / total
        weight = p.caution / (square - mean * mean + 1e-4)
        hessian[i, i] += weight
        gradient[i] += weight * mean


@jit
def pose_target(p: Any) -> None:
    """The quadratic program for the steady state: limits first, then set points, then economy."""
    _extrapolate(p)
    n, count, tracked = p.kernel.n_states, len(p.last), len(p.setpoint)
    z, out, jacobian, rest, slopes, q = p.z, p.out, p.jacobian, p.rest, p.rest_slopes, p.target_problem
    hessian, gradient, matrix, upper, lower = q
    for i in range(count):
        if finite(p.stuck_at[i]):
            rest[n + i] = p.stuck_at[i]
        else:  # a valve that was taken for stuck may have left it anywhere
            rest[n + i] = min(max(rest[n + i], p.low[i]), p.high[i])
    for i in range(n + count):
        z[i] = rest[i]
    for i in range(p.health.shape[2]):
        z[n + count + i] = 0.0
        for s in range(len(p.health)):
            z[n + count + i] += p.health[s, -1, i] / len(p.health)
    evaluate(p.slope_kernel, z, out, jacobian, p.work, True)
    # Row i of `slopes` is the change of state and outputs per command. The last row needs no command.
    for i in range(count + 1):
        for r in range(n):
            p.column[r] = jacobian[r, n + i] * p.span[i] if i < count else out[r] - z[r]
            for c in range(n):
                p.square[r, c] = -jacobian[r, c]
            p.square[r, r] += 1.0 + 1e-6
        solve(p.square, p.column)
        for r in range(n):
            slopes[i, r] = p.column[r]
        for w in range(len(p.watched)):
            row = n + p.watched[w]
            total = jacobian[row, n + i] * p.span[i] if i < count else out[row] + p.offsets[p.watched[w]]
            for c in range(n):
                total += jacobian[row, c] * p.column[c]
            slopes[i, n + w] = total
    for i in range(count):
        gradient[i] = p.economy * slopes[i, -1]
        for k in range(count):
            hessian[i, k] = _TARGET_DAMPING * (i == k)
        for j in range(tracked):
            weight = p.target_weights[j] * slopes[i, n + j]
            gradient[i] += weight * (slopes[count, n + j] - p.history[0, j])
            for k in range(count):
                hessian[i, k] += weight * slopes[k, n + j]
        reach = 0.0 if finite(p.stuck_at[i]) else _TARGET_REACH
        upper[i] = min(max((p.high[i] - rest[n + i]) / p.span[i], -reach), reach)
        lower[i] = min(max((p.low[i] - rest[n + i]) / p.span[i], -reach), reach)
    _stay_familiar(p)
    for b in range(len(p.bounds)):
        for i in range(count):
            matrix[b, i] = p.bound_scales[b] * slopes[i, n + p.bounded[b]]
        upper[len(gradient) + b] = p.bound_scales[b] * (p.bounds[b] - slopes[count, n + p.bounded[b]])


@jit
def _accept_target(p: Any, solution: np.ndarray) -> None:
    """Move the steady state by ``solution``, and set each set point's weight by whether all can be met."""
    n, count, tracked, slopes = p.kernel.n_states, len(p.last), len(p.setpoint), p.rest_slopes
    size, free, travelling = 1.0, 0, False
    for r in range(slopes.shape[1]):
        for i in range(count):
            slopes[count, r] += slopes[i, r] * solution[i]
        if r < n:
            size = max(size, abs(slopes[count, r]) / p.state_scale[r])
    for r in range(n):
        moved = p.rest[r] + slopes[count, r] / size
        p.rest[r] = moved if abs(moved - p.state[r]) < 20.0 * p.state_scale[r] else p.state[r]
    for i in range(count):
        p.rest[n + i] += solution[i] * p.span[i]
        free += not finite(p.stuck_at[i])
        travelling |= abs(solution[i]) > 0.999 * _TARGET_REACH
    at_rest = ahead = 0.0
    for j in range(tracked):
        tolerance = p.tolerance * (p.units[j] if p.units[j] else abs(p.history[0, j]) + 1e-300)
        at_rest = max(at_rest, abs(slopes[count, n + j] - p.history[0, j]) / tolerance)
        ahead = max(ahead, abs(p.shortfall[j]) / tolerance)
    if travelling:  # a target that is still on its way proves no new loss
        at_rest = min(at_rest, p.loss[0])
    loss = UNBOUNDED if free < min(tracked, count) else min(at_rest, ahead)
    p.loss[0] = loss
    for j in range(tracked):
        p.present_weights[j] = p.weights[j] * (
            max(1.0 / (1.0 + loss * loss), YIELD) if p.yielding[j] else 1.0
        )


@jit
def _predict(p: Any, s: int) -> None:
    """Simulate the plan under health sample ``s``, with each watched output's slopes by the plan."""
    n, count, width = p.kernel.n_states, len(p.last), p.moved.shape[1]
    z, out, jacobian, moved, following, plan = p.z, p.out, p.jacobian, p.moved, p.following, p.plan
    watched, predicted, sensitivity, health = p.watched, p.predicted, p.sensitivity, p.health
    kernel, slope_kernel, work, left, share = p.kernel, p.slope_kernel, p.work, p.left, p.share
    columns, used = jacobian.shape[1], 0
    _clear(moved)
    _clear(sensitivity)
    for i in range(n):
        z[i] = p.state[i]
    for t in range(len(predicted)):
        for i in range(count):
            for c in range(used):
                moved[n + i, c] = 0.0
            sent = min(t - p.delays[i], p.free_for[i] - 1)
            if finite(p.stuck_at[i]):
                z[n + i] = p.stuck_at[i]
            elif sent < 0:
                z[n + i] = p.state[p.lines[i] - sent - 1] if t < p.delays[i] else p.last[i]
            else:
                k = left[sent]
                z[n + i] = plan[k, i] + share[sent] * (plan[k + 1, i] - plan[k, i])
                moved[n + i, k * count + i] = (1.0 - share[sent]) * p.span[i]
                moved[n + i, (k + 1) * count + i] = share[sent] * p.span[i]
                used = max(used, (k + 2) * count)
        for i in range(health.shape[2]):
            z[n + count + i] = health[s, min(t, health.shape[1] - 1), i]
        if p.anchors[t]:
            evaluate(slope_kernel, z, out, jacobian, work, True)
        evaluate(kernel, z, out, jacobian, work, False)
        for w in range(len(watched)):
            predicted[t, w] = out[n + watched[w]] + p.offsets[watched[w]]
        _clear(following)
        for c in range(0, used, LANES):
            for r in range(n):
                add_combination(
                    LANES, following, r * width + c, jacobian, r * columns, n + count, moved, c, width
                )
            for w in range(len(watched)):
                at, row = (t * len(watched) + w) * width + c, (n + watched[w]) * columns
                add_combination(LANES, sensitivity, at, jacobian, row, n + count, moved, c, width)
        for r in range(n):
            z[r] = out[r]
            for c in range(width):
                moved[r, c] = following[r, c]


@jit
def _add_tracking(p: Any) -> None:
    """Add the last prediction's squared errors to the cost, as one of the health samples."""
    sensitivity, factors, curvature, gradient = p.sensitivity, p.factors, p.curvature, p.plan_problem[1]
    steps, stride, width = len(p.predicted), len(p.watched), sensitivity.shape[1]
    for j in range(len(p.setpoint)):
        weight = p.present_weights[j] / len(p.health)
        for a in range(len(curvature)):
            total = 0.0
            for t in range(steps):
                factors[t] = weight * sensitivity[t * stride + j, a]
                total += factors[t] * (p.predicted[t, j] - p.references[t, j])
            gradient[a] += total
            for c in range(0, a + 1, LANES):
                add_combination(
                    LANES,
                    curvature,
                    a * width + c,
                    factors,
                    0,
                    steps,
                    sensitivity,
                    j * width + c,
                    stride * width,
                )
        p.shortfall[j] += (p.predicted[-1, j] - p.references[-1, j]) / len(p.health)


@jit
def _add_limits(p: Any) -> None:
    """For each bound and checked sample, keep the constraint of whichever prediction comes closest."""
    _, gradient, matrix, upper, _ = p.plan_problem
    size, checks, sensitivity = len(p.curvature), p.checks, p.sensitivity
    for b in range(len(p.bounds)):
        w, scale = p.bounded[b], p.bound_scales[b]
        for k in range(len(checks)):
            row, room = b * len(checks) + k, scale * (p.bounds[b] - p.predicted[checks[k], w])
            if not room >= upper[len(gradient) + row]:
                upper[len(gradient) + row], source = room, checks[k] * len(p.watched) + w
                for a in range(size):
                    matrix[row, a] = scale * sensitivity[source, a]


@jit
def pose_plan(p: Any, target_solution: np.ndarray) -> bool:
    """The quadratic program over the horizon. Returns whether its numbers are finite."""
    _accept_target(p, target_solution)
    hessian, gradient, _, upper, lower = p.plan_problem
    plan, knots, span, n, count = p.plan, p.knots, p.span, p.kernel.n_states, len(p.last)
    size, first_rate = len(p.curvature), len(gradient) + len(p.bounds) * len(p.checks)
    for k in range(len(knots)):
        for i in range(count):
            a, gap = k * count + i, knots[k] - knots[k - 1] if k else 1
            move = (plan[k, i] - (plan[k - 1, i] if k else p.last[i])) / span[i]
            gradient[a] = p.move_weight * move / gap + p.pull[k] * (plan[k, i] - p.rest[n + i]) / span[i]
            upper[a], lower[a] = (p.high[i] - plan[k, i]) / span[i], (p.low[i] - plan[k, i]) / span[i]
            if k:
                gradient[a - count] -= p.move_weight * move / gap
            if finite(p.stuck_at[i]):
                upper[a] = lower[a] = -move if k == 0 else lower[a - count] - move
            if first_rate < len(upper):
                upper[first_rate + a], lower[first_rate + a] = gap * p.rate[i] - move, -gap * p.rate[i] - move
    for row in range(len(gradient), first_rate):
        upper[row] = UNBOUNDED
    for j in range(len(p.shortfall)):
        p.shortfall[j] = 0.0
    _clear(p.curvature)
    for s in range(len(p.health)):
        _predict(p, s)
        _add_tracking(p)
        _add_limits(p)
    total = 0.0
    for a in range(size):
        for c in range(a + 1):
            hessian[a, c] = hessian[c, a] = p.curvature[a, c] + p.penalty[a, c]
        total += hessian[a, a] + gradient[a]
    for row in range(len(gradient), first_rate):
        total += upper[row]
    return finite(total)


@jit
def accept_plan(p: Any, solution: np.ndarray) -> None:
    """Move the plan by ``solution``, take its first commands as ``last``, and shift it by a sample."""
    plan, knots, count = p.plan, p.knots, len(p.last)
    for i in range(count):
        for k in range(len(knots)):
            plan[k, i] = min(max(plan[k, i] + solution[k * count + i] * p.span[i], p.low[i]), p.high[i])
        reach = p.rate[i] * p.span[i]
        p.last[i] = min(max(plan[0, i], p.last[i] - reach), p.last[i] + reach)
        for k in range(len(knots) - 1):
            plan[k, i] += (plan[k + 1, i] - plan[k, i]) / (knots[k + 1] - knots[k])
