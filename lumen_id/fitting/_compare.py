"""Several families, fitted to the same data and ranked on data that none of them saw."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list
from lumen_id._display import Displayed
from lumen_id._errors import LumenError, check_choice
from lumen_id._families import learned_families
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Data, Runs, channel_matrix, read
from lumen_id.datasets.internal import deal, usual_gap
from lumen_id.fitting._data._preparation import check_names, screened
from lumen_id.fitting._data._training import FOLDS
from lumen_id.fitting._fit import fit
from lumen_id.fitting._validation._validate import Validation, as_lists, validate
from lumen_id.models import Model


@dataclass(frozen=True)
class Comparison(Displayed):
    """What `compare` found.

    Attributes:
        ranking: By ``family``, best first: the ``score``, which is the geometric mean over the outputs of
            ``nrmse``; each output's ``rmse``; the ``order``; and the fit's ``seconds``.
        validations: Each ranked family's model, and its full results on the held-out data.
        failures: Why a family is not ranked: it could not be fitted, or it diverged.
    """

    ranking: xr.Dataset
    validations: dict[str, Validation]
    failures: dict[str, str]

    @property
    def best(self) -> Model:
        """The winner, as fitted without the held-out data."""
        return next(iter(self.validations.values())).model

    def table(self) -> tuple[list[str], list[list[object]]]:
        """A header, and a row for each family: its score, each output's RMS error, order and fit time."""
        columns = as_lists(self.ranking, "family", "score", "rmse", "order", "seconds")
        return ["family", "score", *self.best.ports.outputs.names, "order", "fit time"], [
            [family, f"{score:.2%}", *rmse, order, f"{seconds:.1f} s"]
            for family, score, rmse, order, seconds in zip(*columns, strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        ranking = []
        for family in self.validations:
            row = self.ranking.sel(family=family)
            figures = {str(n): v.to_series().to_dict() if v.ndim else v.item() for n, v in row.items()}
            ranking.append({"family": family} | figures)
        return {"ranking": ranking, "failures": self.failures}


def hold_out(runs: Runs, inputs: Sequence[str]) -> tuple[Runs, Runs]:
    """Every fourth run by name or, from fewer than four, the last quarter of each one's activity, after a gap."""
    if len(runs) >= FOLDS:
        held, order = deal(runs.names, FOLDS) == FOLDS - 1, np.argsort(runs.names, kind="stable")
        return Runs(runs[i] for i in order if not held[i]), Runs(runs[i] for i in order if held[i])
    training, test = [], []
    for run, length in zip(runs, runs.lengths, strict=True):
        moves = np.flatnonzero((np.abs(np.diff(channel_matrix(run, inputs), axis=0)) > 0).any(axis=1))
        idle_end = len(moves) > 1 and moves[-1] < (1 - 0.5 / FOLDS) * length  # half of that quarter or more
        first, last = moves[[0, -1]].tolist() if idle_end else (0, length)
        cut = (first + (FOLDS - 1) * last) // FOLDS
        training.append(run.isel(time=slice(cut - usual_gap(last - first))))
        test.append(run.isel(time=slice(cut, None)))
    return Runs(training), Runs(test)


def compare(
    data: Data,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    health: Sequence[str] = (),
    families: Sequence[str] | None = None,
    held_out: Data | None = None,
    seed: int = 0,
    effort: str = "normal",
    workers: Workers | int | None = None,
) -> Comparison:
    """Fit each of ``families``, and rank them by their free-run error on held-out data.

    Args:
        families: The default is all but ``ensemble``, which takes longest.
        held_out: The runs to rank on. The default takes every fourth run from ``data`` or, from fewer than
            four, the last quarter of each.

    The other arguments are those of `fit`. As there, bad samples are left out and long idling is thinned.
    """
    families = learned_families(slow=False) if families is None else name_list(families)
    for family in families or [""]:
        check_choice("model family", family, learned_families())
    inputs, outputs, health = check_names(inputs, outputs, health)
    runs = screened(read(data), [*inputs, *health], outputs)[0]
    training, test = hold_out(runs, inputs) if held_out is None else (runs, read(held_out))
    channels: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "health": health}
    results, seconds, failures = {}, {}, {}
    for family in dict.fromkeys(families):
        log.info("Fitting the %s family.", family)
        started = time.perf_counter()
        try:
            model = fit(training, family=family, seed=seed, effort=effort, workers=workers, **channels)
            seconds[family] = time.perf_counter() - started
            result = validate(model, test)
        except LumenError as error:
            failures[family] = str(error)
            continue
        if result.failures:
            failures[family] = result.failures[0]
        else:
            results[family] = result
    if not results:
        raise LumenError(next(iter(failures.values())))

    errors = xr.concat([result.errors[["rmse", "nrmse"]] for result in results.values()], "family")
    # An output that is constant or missing in the held-out data says nothing about the ranking.
    logs = xr.apply_ufunc(np.log, errors["nrmse"].where(np.isfinite(errors["nrmse"])).clip(1e-12))
    ranking = errors.assign(
        score=np.exp(logs.mean("output")),
        order=("family", [result.model.order for result in results.values()]),
        seconds=("family", [seconds[family] for family in results]),
    )
    ranking = ranking.assign_coords(family=list(results)).sortby("score")
    return Comparison(ranking, {name: results[name] for name in ranking["family"].values.tolist()}, failures)
