"""The tasks that DLR has shown: four valves on its test stand, and two valves from 40 to 80 bar."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from benchmarks._table import Table
from benchmarks.loops.control import EPISODES, ORACLE, OURS, breaches, pair
from lumen_id import LumenError
from lumen_id.engine._calibration._published import at_rest, bench_engine
from lumen_id.engine._plant._envelopes import LIMITS
from lumen_id.evaluation import evaluate
from lumen_id.evaluation._engine_knowledge import MINUTES

LOW, TOPS, RATIO = 40.0, (70.0, 75.0, 80.0), 3.4
_GUESSES = ((0.52, 0.27, 1, 0.56), (0.4, 0.3, 0.9, 0.2), (0.8, 0.15, 1, 0.5))  # of FCV, XCV, OCV and BPV
_SEARCH = {"eps": 1e-4, "maxiter": 100, "ftol": 1e-7}
_PACE = 0.1  # scales the objective, and so keeps the first steps short


def run(data: Path) -> list[Table]:
    return [_four_valves(), _reach()]


def _four_valves() -> Table:
    result = evaluate((2, 3), ["pi", OURS, ORACLE], episodes=EPISODES, valves=4)
    rows: list[list[object]] = []
    for (case, label), own in result.episodes.groupby(["case", "controller"], sort=False):
        errors = own[[f"mape_{name}" for name in result.task.tracked]]
        rows.append([case, label, pair(errors.mean()), pair([errors.mean(axis=None)]), breaches(own)])
    rows.append(["", "DLR's agent, on its own simulator", "0.5 / 0.3 / 0.2 / 0.4", "0.35", ""])
    method = (
        f"`lumen-id evaluate --valves 4`, designed with defaults from {MINUTES} minutes of noisy open-loop logs "
        f"({MINUTES * 1200:,} steps), on {EPISODES} unseen episodes a case. DLR's agent had 5 million steps, and its "
        "figures are second-hand. Ours are our engine's, not LUMEN's."
    )
    header = ["Case", "Controller", f"Error {' / '.join(result.task.tracked)}, %", "Mean"]
    return Table("Four valves", method, [*header, "Episodes over a limit, longest"], rows)


def _reach() -> Table:
    engine, limits = bench_engine(), LIMITS[1:5]

    def ends(x: np.ndarray) -> list[dict[str, float]]:
        """``x`` has the four fixed openings, TFV and TOV at each end, and the least margin."""
        return [at_rest(engine, (*own, *x[:4])) for own in (x[4:6], x[6:8])]

    def margins(x: np.ndarray) -> np.ndarray:
        return np.array([[limit.margin(values[limit.name]) for limit in limits] for values in ends(x)])

    def best(top: float) -> np.ndarray:
        def misses(x: np.ndarray) -> np.ndarray:
            return np.ravel([[own["p_cc"], own["r_of"]] for own in ends(x)]) / [LOW, RATIO, top, RATIO] - 1

        demands = [
            {"type": "eq", "fun": misses},
            {"type": "ineq", "fun": lambda x: margins(x).ravel() - x[8]},
        ]
        options = {"bounds": [(0.02, 1)] * 8 + [(-1, 1)], "constraints": demands, "options": _SEARCH}
        found = []
        for own in _GUESSES:
            with suppress(LumenError):  # the search has strayed to openings at which the engine does not run
                found.append(minimize(lambda x: -_PACE * x[8], [*own, 0.25, 0.2, 0.7, 0.5, 0], **options).x)
        return max((x for x in found if np.abs(misses(x)).max() < 1e-3), key=lambda x: margins(x).min())

    rows = []
    for top in TOPS:
        end, limit = np.unravel_index((own := margins(x := best(top))).argmin(), own.shape)
        nearest = f"`{limits[limit].name}` at {(LOW, top)[end]:g} bar"
        rows.append([f"{top:g}", pair(x[:4]), pair(x[6:8]), f"{100 * own.min():+.1f}", nearest])
    method = (
        f"The fixed openings with which TFV and TOV hold both {LOW:g} bar and a higher pressure at a mixture "
        f"ratio of {RATIO}, furthest from the enforced limits. It is the best of three local searches on the "
        "nominal engine at rest, so it speaks for this calibration only."
    )
    header = ["Highest pressure, bar", "FCV / XCV / OCV / BPV", "TFV / TOV there", "Least margin, %", "Of"]
    return Table("How far two valves reach", method, header, rows)
