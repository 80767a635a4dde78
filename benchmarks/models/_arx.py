"""The baseline: least-squares ARX, with the order whose free run is best on the last quarter of the training runs."""

from collections.abc import Sequence

import numpy as np

Record = tuple[np.ndarray, np.ndarray]  # inputs and outputs, samples by channels
_ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 40)


def _regressors(u: np.ndarray, y: np.ndarray, order: int) -> np.ndarray:
    past = [y[order - lag : len(y) - lag] for lag in range(1, order + 1)]
    past += [u[order - lag : len(u) - lag] for lag in range(order + 1)]
    return np.hstack([*past, np.ones((len(y) - order, 1))])


class Arx:
    def __init__(self, records: Sequence[Record], order: int) -> None:
        table = np.vstack([_regressors(u, y, order) for u, y in records])
        self.order, self.weights = (
            order,
            np.linalg.lstsq(table, np.vstack([y[order:] for _, y in records]))[0],
        )

    def free_run(self, u: np.ndarray, y: np.ndarray, warmup: int) -> np.ndarray:
        run, order, own = y.copy(), self.order, self.order * y.shape[1]
        forced = _regressors(u, y, order)[:, own:] @ self.weights[own:]
        with np.errstate(all="ignore"):
            for k in range(warmup, len(y)):
                run[k] = run[k - order : k][::-1].ravel() @ self.weights[:own] + forced[k - order]
        return run


def relative_error(predicted: np.ndarray, true: np.ndarray, warmup: int) -> float:
    """The RMS error after the warm-up over the output's standard deviation, averaged over the outputs."""
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.mean((predicted - true)[warmup:] ** 2, axis=0)) / true[warmup:].std(axis=0)
    return float(np.nan_to_num(errors.mean(), nan=np.inf, posinf=np.inf))


def fit_arx(records: Sequence[Record], longest: int) -> Arx:
    cuts = [3 * len(y) // 4 for _, y in records]
    heads = [(u[:cut], y[:cut]) for (u, y), cut in zip(records, cuts, strict=True)]
    tails = [(u[cut:], y[cut:]) for (u, y), cut in zip(records, cuts, strict=True)]

    def error(order: int) -> float:
        model = Arx(heads, order)
        return float(np.mean([relative_error(model.free_run(u, y, order), y, order) for u, y in tails]))

    return Arx(records, min((order for order in _ORDERS if order <= longest), key=error))
