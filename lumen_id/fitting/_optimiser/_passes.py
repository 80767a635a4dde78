"""The optimiser's two compiled passes over one segment: its prediction errors, and their derivatives.

The derivatives are forward sensitivities. With S = dx/dθ, and A, C the Jacobians of the step by the state::

    dy/dθ = C S + ∂y/∂θ
    S'    = A S + ∂x'/∂θ - gain dy/dθ

Under a `Disturbance`, the errors and dy/dθ both pass through its Kalman filter.

Their columns are the initial state, the parameters and the gain, padded to a multiple of LANES. They are single
precision, and stored flat. Indices are unsigned where a loop must vectorise.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from lumen_id._compiled import add_combination, cached
from lumen_id.datasets.internal import GAP, HELD_OUT, TRAIN
from lumen_id.fitting._data._training import Signals
from lumen_id.fitting._optimiser._disturbance import Disturbance, next_variance, stationary_variance
from lumen_id.models import Kernel
from lumen_id.models.internal import buffers, call_step

LANES, PARTS = 32, GAP + 1
_MISSING = -1  # in place of a part, where there is no measurement
_BATCHES, _SHORTEST_BATCH, _LONGEST_BATCH = 25, 32, 1000  # per segment, and samples in each
_FLUSH = 32  # samples that the gradient is summed over in single precision
_TINY = 1e-15  # in place of zero, so that decaying sensitivities never become slow, denormal numbers
_MULTIPLIER, _INCREMENT = map(np.uint64, (6364136223846793005, 1442695040888963407))  # Knuth's MMIX generator
_TOP_BIT = np.uint64(63)  # which gives a random sign

# Python allocates every array. Counting references to them would take longer than a sample's arithmetic.
_pass = partial(cached, nogil=True, _nrt=False)
_part = partial(cached, forceinline=True, _nrt=False)

Array = np.ndarray


class Predictor(NamedTuple):
    """``x' = f(x, u) + gain (measured - h(x, u))``. With a gain of no rows it is a free run.

    ``delays`` are the inputs' dead times, then the outputs'. A measurement is moved back by its own.
    With a ``disturbance`` in place of a gain, the errors are its innovations. A ``blind`` predictor takes no
    correction from held-out samples.
    """

    kernel: Kernel
    delays: Array
    gain: Array
    one_step: bool
    disturbance: Disturbance
    blind: bool
    # Scratch space for one sample: the arrays of `evaluate`, and each output's error and part.
    z: Array
    out: Array
    jacobian: Array
    work: Array
    errors: Array
    parts: Array
    # By output: the disturbance and its variance, its Kalman gain, and what makes its innovation's variance steady.
    level: Array
    variance: Array
    share: Array
    steadying: Array

    @classmethod
    def of(
        cls, kernel: Kernel, delays: Array, gain: Array, disturbance: Disturbance, *, blind: bool = False
    ) -> Self:
        (errors, *filtered), parts = np.zeros((5, kernel.n_outputs)), np.zeros(kernel.n_outputs, np.int64)
        settings = len(gain) > 0, disturbance, blind
        return cls(
            kernel, delays, np.ascontiguousarray(gain), *settings, *buffers(kernel), errors, parts, *filtered
        )


class ErrorSums(NamedTuple):
    """By part and output: the number of errors, the sum of their squares, and that of their squared batch sums."""

    counts: Array
    squares: Array
    batch_squares: Array
    batch: Array  # the sum of the batch that is under way


class Equation(NamedTuple):
    """Where the three blocks of a network's state or output equation begin among its weights, and its units."""

    linear: int = 0
    mixing: int = 0
    hidden: int = 0
    units: int = 0


class Derivatives(NamedTuple):
    """How a step depends directly on the fitted parameters. A structure fills in one of three schemes:

    - A network gives its ``weights``, and the layout of its ``state`` and ``output`` equations.
    - A model that is linear in its parameters leaves the regressors at the end of its work array, and gives
      the ``rows`` of ``out`` that each one adds to.
    - Any other gives ``variants`` for finite differences: its kernel's parameters after each of the ``steps``.
    """

    weights: Array = np.empty(0, np.float32)
    state: Equation = Equation()
    output: Equation = Equation()
    rows: Array = np.empty((0, 0), np.int64)
    variants: Array = np.empty((0, 0))
    steps: Array = np.empty(0)


class Trajectory(NamedTuple):
    """The state and its sensitivities, which a pass advances. ``rest`` is ``inv(I - A)`` if they start at rest."""

    state: Array
    sensitivity: Array
    rest: Array = np.empty((0, 0), np.float32)


class Sketch(NamedTuple):
    """The exact gradient, and a sketch of the Jacobian, with each output's errors multiplied by its ``weight``.

    A sample's Jacobian rows are summed with random signs into ``groups``, which are dealt in turn onto
    ``rows``. So ``rows.T @ rows`` is an unbiased estimate of the Gauss-Newton matrix, and is
    exact when there is a row for every measurement.
    """

    gradient: Array
    rows: Array
    weight: Array
    groups: int
    seed: int


class _Scratch(NamedTuple):
    """For one sample. A network's direct derivatives are kept as factors, and the other schemes' as a table."""

    size: int  # parameters
    columns: int
    carried: int  # the leading columns, in which the state's sensitivities can be other than zero
    now: Array  # S and S' take turns in these two, which are aligned for vector loads
    then: Array
    mixing: Array  # the state's mixing weights, each repeated for all the slopes of its unit
    moved: Array  # ``out`` of a variant
    point: Array  # [z, 1]
    values: Array  # of the hidden units: the state's, then the outputs'
    slopes: Array  # each unit's derivatives by its own weights
    table: Array  # a row for each entry of ``out``
    factors: Array  # of the rows of S in a sum
    mix: Array  # of the outputs in a sum
    gradient: Array
    levels: Array  # the derivatives of each output's disturbance


@_part
def _predict(model: Predictor, signals: Signals, state: Array, k: int, differentiate: int) -> None:
    """Evaluate sample ``k``, and compare it with the measurements."""
    address, parameters, layout, n, n_inputs, n_outputs, _ = model.kernel
    inputs, outputs, part, _ = signals
    for i in range(n):
        model.z[i] = state[i]
    for i in range(n_inputs):
        model.z[n + i] = inputs[max(k - model.delays[i], 0), i]  # `shifted_rows`, for one sample
    call_step(address, parameters, layout, model.z, model.out, model.jacobian, model.work, differentiate)
    for j in range(n_outputs):
        at, model.parts[j] = k + model.delays[n_inputs + j], _MISSING
        if k >= 0 and at < len(part) and not np.isnan(outputs[at, j]):
            model.errors[j], model.parts[j] = outputs[at, j] - model.out[n + j], part[at]


@_part
def _whiten(model: Predictor, first: bool) -> None:
    """Replace each error by the innovation of its disturbance."""
    for j in range(len(model.disturbance.decay)):
        decay, gain = model.disturbance.decay[j], model.disturbance.gain[j]
        if first:
            model.level[j], model.variance[j] = 0.0, stationary_variance(decay, gain)
        model.share[j] = 0.0
        if model.parts[j] != _MISSING:
            inverse, innovation = 1.0 / (model.variance[j] + 1.0 - gain), model.errors[j] - model.level[j]
            model.share[j], model.steadying[j] = model.variance[j] * inverse, np.sqrt(inverse)
            model.level[j] += model.share[j] * innovation
            model.errors[j] = innovation * model.steadying[j]
        model.level[j] *= decay
        model.variance[j] = next_variance(model.variance[j] * (1.0 - model.share[j]), decay, gain)


@_part
def _correct(model: Predictor, state: Array) -> None:
    """Advance ``state``, and feed the errors back."""
    for i in range(len(state)):
        state[i] = model.out[i]
    for j in range(len(model.errors)):
        unseen = model.parts[j] == _MISSING or (model.blind and model.parts[j] == HELD_OUT)
        for i in range(0 if unseen else len(model.gain)):
            state[i] += model.gain[i, j] * model.errors[j]


@_pass
def measure(model: Predictor, signals: Signals, state: Array, sums: ErrorSums, residuals: Array) -> None:
    """Run the predictor from ``state``, and add its errors to ``sums``.

    Unless it is empty, ``residuals`` gets the errors as they are before a disturbance is taken out.
    """
    length = len(signals.part)
    batch = min(max(length // _BATCHES, _SHORTEST_BATCH), _LONGEST_BATCH)
    for k in range(signals.first, length):
        _predict(model, signals, state, k, 0)
        _correct(model, state)
        for j in range(len(model.errors) if len(residuals) else 0):
            if model.parts[j] != _MISSING:
                residuals[k + model.delays[model.kernel.n_inputs + j], j] = model.errors[j]
        _whiten(model, k == signals.first)
        for j in range(len(model.errors)):
            error, part = model.errors[j], model.parts[j]
            if part != _MISSING:
                sums.counts[part, j] += 1.0
                sums.squares[part, j] += error * error
                sums.batch[part, j] += error
        for part in range(PARTS if k % batch == batch - 1 or k == length - 1 else 0):
            for j in range(len(model.errors)):
                sums.batch_squares[part, j] += sums.batch[part, j] ** 2
                sums.batch[part, j] = 0.0


@_part
def _differentiate(model: Predictor, direct: Derivatives, scratch: _Scratch) -> None:
    """The direct derivatives, by whichever of the three schemes ``direct`` gives."""
    kernel, point, size, width = model.kernel, scratch.point, scratch.size, len(scratch.point)
    for i in range(len(model.z)):
        point[i] = model.z[i]
    for a in range(len(scratch.values)):
        later, s = a - direct.state.units, np.float32(0.0)
        start = direct.state.hidden + a * width if later < 0 else direct.output.hidden + later * width
        for i in range(width):
            s += direct.weights[np.uint64(start + i)] * point[i]
        root = np.float32(1.0) / np.sqrt(np.float32(1.0) + s * s)
        scratch.values[a], slope = s * root, root * root * root
        for i in range(width):
            scratch.slopes[np.uint64(a * width + i)] = slope * point[i]
    for p in range(len(direct.rows)):
        for i in range(direct.rows.shape[1]):
            scratch.table[direct.rows[p, i] * size + p] = model.work[kernel.work_size - size + p]
    for p in range(len(direct.steps)):
        moved, work = scratch.moved, model.work
        call_step(kernel.address, direct.variants[p], kernel.layout, model.z, moved, work, work, 0)
        for i in range(len(moved)):
            scratch.table[i * size + p] = (moved[i] - model.out[i]) / direct.steps[p]


@_part
def _add(target: Array, at: int, factor: Any, source: Array, start: int, count: int) -> None:
    for i in range(count):
        target[np.uint64(at + i)] += factor * source[np.uint64(start + i)]


@_part
def _add_dy(model: Predictor, direct: Derivatives, scratch: _Scratch, now: Array, to: Array, at: int) -> None:
    """Add ``scratch.mix @ dy/dθ`` to the row that begins at ``to[at]``. ``now`` is S."""
    n, width, mix, factors = model.kernel.n_states, len(scratch.point), scratch.mix, scratch.factors
    (linear, mixing, hidden, units), first, before = direct.output, at + n, direct.state.units
    for i in range(n):
        factors[i] = 0.0
    for j in range(len(mix)):
        if mix[j] == 0.0:
            continue
        for i in range(n):
            factors[i] += mix[j] * model.jacobian[n + j, i]
        if len(direct.weights):
            _add(to, first + linear + j * width, mix[j], scratch.point, 0, width)
            _add(to, first + mixing + j * units, mix[j], scratch.values, before, units)
        else:
            _add(to, first, mix[j], scratch.table, (n + j) * scratch.size, scratch.size)
    for a in range(units):
        s = np.float32(0.0)
        for j in range(len(mix)):
            s += mix[j] * direct.weights[np.uint64(mixing + j * units + a)]
        _add(to, first + hidden + a * width, s, scratch.slopes, (before + a) * width, width)
    for c in range(0, scratch.carried, LANES):
        add_combination(LANES, to, at + c, factors, 0, n, now, c, scratch.columns)


@_part
def _propagate(model: Predictor, direct: Derivatives, scratch: _Scratch, now: Array, then: Array) -> None:
    """Write S' to ``then``. ``now`` is S, followed by dy/dθ if there is a gain."""
    n, p, width, one = model.kernel.n_states, model.kernel.n_outputs, len(scratch.point), np.float32(1.0)
    (linear, mixing, hidden, units), factors, fed_back = direct.state, scratch.factors, p * model.one_step
    for i in range(n):
        at, first = i * scratch.columns, i * scratch.columns + n
        for c in range(min(scratch.carried + LANES, scratch.columns)):
            then[np.uint64(at + c)] = _TINY
        for c in range(n):
            factors[c] = model.jacobian[i, c]
        if len(direct.weights):
            _add(then, first + linear + i * width, one, scratch.point, 0, width)
            _add(then, first + mixing + i * units, one, scratch.values, 0, units)
            for c in range(units * width):
                slope = scratch.mixing[np.uint64(i * units * width + c)] * scratch.slopes[c]
                then[np.uint64(first + hidden + c)] = slope
        else:
            _add(then, first, one, scratch.table, i * scratch.size, scratch.size)
        for j in range(fed_back):
            factors[n + j] = 0.0
            if model.parts[j] != _MISSING:
                factors[n + j], then[first + scratch.size + i * p + j] = -model.gain[i, j], model.errors[j]
        for c in range(0, scratch.carried, LANES):
            add_combination(LANES, then, at + c, factors, 0, n + fed_back, now, c, scratch.columns)


@_part
def _output_rows(model: Predictor, direct: Derivatives, scratch: _Scratch, now: Array) -> None:
    """Write each output's dy/dθ after S in ``now``. Under a disturbance, it is that of the innovation."""
    n, p, columns = model.kernel.n_states, model.kernel.n_outputs, scratch.columns
    for output in range(p):
        at = (n + output) * columns
        for j in range(p):
            scratch.mix[j] = j == output
        for c in range(columns):
            now[np.uint64(at + c)] = 0.0
        _add_dy(model, direct, scratch, now, now, at)
        if len(model.disturbance.decay):
            decay, share = np.float32(model.disturbance.decay[output]), np.float32(model.share[output])
            steadying, first = np.float32(model.steadying[output]), output * columns
            for c in range(columns):
                level = scratch.levels[np.uint64(first + c)]
                innovation = now[np.uint64(at + c)] - level
                scratch.levels[np.uint64(first + c)] = decay * (level + share * innovation) + np.float32(
                    _TINY
                )
                now[np.uint64(at + c)] = steadying * innovation


@_pass
def _accumulate(
    model: Predictor, direct: Derivatives, scratch: _Scratch, signals: Signals, path: Trajectory, sums: Sketch
) -> None:
    n, p, columns, mix = model.kernel.n_states, model.kernel.n_outputs, scratch.columns, scratch.mix
    now, then, random, dealt = scratch.now, scratch.then, np.uint64(2 * sums.seed + 1), 0
    filtered = model.one_step or len(model.disturbance.decay) > 0
    for k in range(-1 if len(path.rest) else signals.first, len(signals.part)):
        _predict(model, signals, path.state, k, 1)
        _whiten(model, k <= signals.first)
        _differentiate(model, direct, scratch)
        if filtered:
            _output_rows(model, direct, scratch, now)
        trained = False
        for j in range(p):
            trained |= model.parts[j] == TRAIN
            mix[j] = sums.weight[j] ** 2 * model.errors[j] if model.parts[j] == TRAIN else 0.0
        for group in range(1 + sums.groups if trained else 0):  # the gradient, and then the sketch
            to, at = scratch.gradient, 0
            if group:
                to, at, dealt = sums.rows, dealt, dealt + columns if dealt + columns < len(sums.rows) else 0
                for j in range(p):
                    mix[j] = 0.0
                for j in range(group - 1, p, sums.groups):
                    random = random * _MULTIPLIER + _INCREMENT
                    mix[j] = (model.parts[j] == TRAIN) * sums.weight[j] * (1.0 - 2.0 * (random >> _TOP_BIT))
            if not filtered:
                _add_dy(model, direct, scratch, now, to, at)
            for j in range(p if filtered else 0):
                _add(to, at, mix[j], now, (n + j) * columns, columns if mix[j] else 0)
        for c in range(columns if k % _FLUSH == 0 or k == len(signals.part) - 1 else 0):
            sums.gradient[c], scratch.gradient[c] = sums.gradient[c] + scratch.gradient[c], 0.0
        _propagate(model, direct, scratch, now, then)
        if k >= 0:
            _correct(model, path.state)
            now, then = then, now
        else:  # One step before the first sample gives the sensitivities at rest: S = inv(I - A) ∂x'/∂θ.
            for i in range(n):
                for c in range(0, scratch.carried, LANES):
                    add_combination(LANES, now, i * columns + c, path.rest, i * n, n, then, c, columns)
    for i in range(n * columns):
        path.sensitivity[i] = now[i]


def accumulate(model: Predictor, direct: Derivatives, signals: Signals, path: Trajectory, to: Sketch) -> None:
    """Carry ``path`` through a segment, and add the samples that are marked TRAIN ``to`` the sums."""
    n, rows, width, columns = len(path.state), len(model.out), len(model.z) + 1, len(to.gradient)
    tabled, units = len(direct.rows) + len(direct.steps), direct.state.units + direct.output.units
    carried = columns if tabled or model.one_step else n + direct.output.linear
    mixing = direct.weights[direct.state.mixing : direct.state.hidden].repeat(width)
    space = np.zeros(2 * rows * columns + LANES, np.float32)
    now, then = space[-(space.ctypes.data // space.itemsize) % LANES :][: 2 * rows * columns].reshape(2, -1)
    now[: n * columns] = path.sensitivity
    sizes = units, units * width, rows * tabled, rows, rows - n, columns, (rows - n) * columns
    arrays: Any = np.zeros(rows), np.ones(width, np.float32), *(np.zeros(size, np.float32) for size in sizes)
    scratch = _Scratch(len(direct.weights) + tabled, columns, carried, now, then, mixing, *arrays)
    _accumulate(model, direct, scratch, signals, path, to)
