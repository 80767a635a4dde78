"""All that the compiled parts of an MPC step work on: settings, state, scratch space and the two programs."""

import daqp
import numpy as np

from lumen_id._compiled import Record, array, padded, variable
from lumen_id.control._mpc._settings import TARGET_WEIGHT, Moves, MpcSettings, Objective, OutputBounds
from lumen_id.control._task._response import middle_point, step_responses
from lumen_id.control._task._task import Task
from lumen_id.models import Kernel, Model

LANES = 8  # numbers that `add_combination` takes at once. Rows of sensitivities are padded to a multiple
UNBOUNDED = 1e30
_LIMIT_WEIGHT = 2.0  # per sample of the horizon, and per share of an output's reach
_SLACK_CURVATURE = 10.0  # a slack's quadratic cost over its linear one


class PlannerState(Record):
    """What the planner was last told, and what it carries from one sample to the next."""

    estimate: np.ndarray = array("augmented")  # of the model's delay-augmented state
    offsets: np.ndarray = array("outputs")
    health: np.ndarray = array("scenarios", "times", "factors")
    stuck_at: np.ndarray = array("commands", initial=np.nan)  # NaN for a command that acts
    free_for: np.ndarray = array("commands", dtype=np.int64, initial=2**62)  # samples until it sticks
    setpoint: np.ndarray = array("tracked")
    future: np.ndarray = array("steps", "tracked")  # the set points of the next samples,
    foreseen: int = variable(0)  # of which so many are known
    last_setpoint: np.ndarray = array("tracked")
    last_change: np.ndarray = array("tracked")
    persistence: np.ndarray = array("tracked", initial=1.0)  # the mean share of a slope that has gone on
    slope: np.ndarray = array("tracked")
    commands: np.ndarray = array("commands")  # the last ones given
    plan: np.ndarray = array("knots", "commands")
    target_state: np.ndarray = array("order")
    target_commands: np.ndarray = array("commands")
    final_error: np.ndarray = array("tracked")  # predicted for the end of the horizon
    loss: float = variable(0.0)  # the error that will remain, in tolerances
    started: bool = variable(False)


class PlannerScratch(Record):
    """What one step works out. A sensitivity is a derivative by the plan."""

    z: np.ndarray = array("arguments")  # these four are those of `evaluate`
    out: np.ndarray = array("results")
    jacobian: np.ndarray = array("results", "arguments")
    work: np.ndarray = array("work")
    linearised_at: np.ndarray = array("order")
    square: np.ndarray = array("order", "order")
    column: np.ndarray = array("order")
    static_gain: np.ndarray = array("commands", "settled")  # of the state and then the watched outputs
    settled: np.ndarray = array("settled")  # the state's way to rest, and then the watched outputs there
    closeness: np.ndarray = array("training")
    references: np.ndarray = array("steps", "tracked")
    weights: np.ndarray = array("tracked")  # the objective's, lowered for set points that give way
    predicted: np.ndarray = array("steps", "watched")
    sensitivity: np.ndarray = array("steps", "watched", "width")
    z_sensitivity: np.ndarray = array("arguments", "width")
    next_sensitivity: np.ndarray = array("order", "width")
    curvature: np.ndarray = array("width", "width")
    weighted: np.ndarray = array("steps")


class QuadraticProgram(Record):
    """In DAQP's form: ``size`` variables, then slacks that cost ``weight``, and ``rows`` constraints."""

    hessian: np.ndarray = array("variables", "variables")
    gradient: np.ndarray = array("variables")
    matrix: np.ndarray = array("rows", "variables")
    upper: np.ndarray = array("bounds", initial=UNBOUNDED)  # of the variables, and then of the rows
    lower: np.ndarray = array("bounds", initial=-UNBOUNDED)

    def __init__(self, size: int, slacks: int, rows: int, weight: float) -> None:
        super().__init__(rows=rows, variables=size + slacks, bounds=size + slacks + rows)
        last = slice(size, size + slacks)
        self.hessian[last, last] = _SLACK_CURVATURE * weight * np.eye(slacks)
        self.gradient[last], self.lower[last] = weight, 0.0

    def solve(self) -> np.ndarray | None:
        """The solution, if there is one. DAQP reports success for NaN input, so the cost is checked too."""
        arrays = self.hessian, self.gradient, self.matrix, self.upper, self.lower
        solution, cost, status, _ = daqp.solve(*arrays)
        return solution if status > 0 and abs(cost) < UNBOUNDED else None


class MpcProblem(Record):
    """The parts of one `Planner`, which explains the arguments."""

    _local = ("kernel", "smooth_kernel")

    kernel: Kernel
    smooth_kernel: Kernel
    state_scale: np.ndarray
    moves: Moves
    objective: Objective
    bounds: OutputBounds
    state: PlannerState
    scratch: PlannerScratch
    target_qp: QuadraticProgram  # a row per bound
    plan_qp: QuadraticProgram  # a row per bound and checked sample, then one per move if rates are limited

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: MpcSettings,
        scenarios: int,
        preview: bool,
        smooth: Kernel | None,
    ) -> None:
        self.model, self._smooth, self.state_scale = model, smooth, model.state_scale.copy()
        self.middle = middle_point(model, task)
        self.moves = moves = Moves(model, task, settings, self.middle)
        reach = np.linalg.norm(step_responses(model, self.middle, moves.horizon) * moves.span, axis=2)
        reach = np.maximum(reach.max(axis=0), 1e-3 * model.ports.outputs.array("scale"))
        self.objective = objective = Objective(model, task, settings, reach)
        self.bounds = OutputBounds(task, settings.margin, moves, objective.names, reach[objective.watched])
        self._make_room(scenarios, moves.steps if preview else 1)
        self._pose_constraints(rate_limited=settings.rate is not None)

    def _make_room(self, scenarios: int, times: int) -> None:
        model, ports, moves, objective = self.model, self.model.ports, self.moves, self.objective
        n, watched, knots = model.order, len(objective.watched), len(moves.knots)
        sizes = {"order": n, "commands": len(moves.span), "tracked": len(objective.weights)}
        sizes |= {"augmented": model.delay_lines[-1], "outputs": len(ports.outputs), "knots": knots}
        sizes["steps"] = moves.steps
        self.state = PlannerState(scenarios=scenarios, times=times, factors=len(ports.health), **sizes)
        sizes |= {"arguments": n + len(ports.inputs), "results": n + len(ports.outputs)}
        sizes |= {"work": model.kernel.work_size, "training": objective.training_outputs.shape[1]}
        width = padded(len(moves.hessian), LANES)
        self.scratch = PlannerScratch(watched=watched, settled=n + watched, width=width, **sizes)

    def _pose_constraints(self, *, rate_limited: bool) -> None:
        moves, checks, slacks = self.moves, self.bounds.checks, len(self.bounds.values)
        self.target_qp = QuadraticProgram(len(moves.span), slacks, slacks, TARGET_WEIGHT)
        self.target_qp.matrix[:, len(moves.span) :] = -np.eye(slacks)
        size, rows, weight = len(moves.hessian), slacks * len(checks), _LIMIT_WEIGHT * moves.horizon
        self.plan_qp = QuadraticProgram(size, slacks, rows + size * rate_limited, weight)
        # Early samples are softer, so that a breach that is too near to prevent does not excuse later ones.
        softness = moves.horizon / (checks - moves.delays.min())
        self.plan_qp.matrix[:rows, size:] = -np.kron(np.eye(slacks), softness[:, None])
        self.plan_qp.matrix[rows:, :size] = moves.differences[: size * rate_limited]

    def _bind(self) -> None:
        self.kernel, self.smooth_kernel = self.model.kernel, self._smooth or self.model.kernel
