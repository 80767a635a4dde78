"""The result of an evaluation: its episodes, their means and tails, and paired differences."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._display import Displayed
from lumen_id._errors import check_choice
from lumen_id.control import Task

Case: TypeAlias = int | str

KINDS = ("ordinary", "stuck", "unreachable")
TAIL = 0.9
_RESAMPLES = 2000
_FEWEST_FOR_TAIL = 20
_PLAIN = (
    "violation_s",
    "valve_travel",
    "oscillation",
    "recovery_s",
    "degraded_s",
    "flag_delay_s",
    "shutdown",
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(Displayed):
    """Controllers on the same episodes.

    Attributes:
        episodes: A row per case, seed and controller, with the figures of `episode_metrics`. Its ``kind`` is
            ``stuck`` if a valve sticks, ``unreachable`` if the oracle took part and lost a set point, and
            otherwise ``ordinary``.
        examples: The first episode of each case, as a run per controller.
    """

    plant: str
    task: Task
    episodes: pd.DataFrame
    examples: dict[Case, dict[str, xr.Dataset]]

    def summary(self) -> list[dict[str, Any]]:
        """For each case and controller: means over all episodes, their tail, and both by kind of episode."""
        differences, entries = self.differences(), []
        for (case, controller), rows in self.episodes.groupby(["case", "controller"], sort=False):
            entry = {"case": np.asarray(case).item(), "controller": controller, **self.figures(rows)}
            entry["kinds"] = {
                kind: {"share": len(part) / len(rows), **self.figures(part)}
                for kind, part in rows.groupby("kind")
            }
            own = differences[(differences["case"] == case) & (differences["controller"] == controller)]
            entries.append(
                entry | {"differences": own.drop(columns=["case", "controller"]).to_dict("records")}
            )
        return entries

    def figures(self, rows: pd.DataFrame) -> dict[str, Any]:
        """The means and 90th percentiles of some rows of `episodes`. Their steps are pooled."""
        groups = {
            **dict.fromkeys(("mape", "settled_mape", "iae"), self.task.tracked),
            "limit_s": [limit.name for limit in self.task.limits if f"limit_s_{limit.name}" in rows],
            **({"total": [self.task.minimise]} if self.task.minimise else {}),
        }

        steps = {name: np.concatenate(rows[name].tolist()) for name in ("settling_s", "overshoot")}
        plain = {name: rows[name] for name in _PLAIN} | steps

        def reduced(statistic: Any) -> dict[str, Any]:
            def of(values: Any) -> float:
                known = np.asarray(values, np.float64)
                return float(statistic(known[~np.isnan(known)])) if (~np.isnan(known)).any() else np.nan

            by_output = {
                group: {name: of(rows[f"{group}_{name}"]) for name in groups[group]} for group in groups
            }
            return by_output | {name: of(values) for name, values in plain.items()}

        return {"episodes": len(rows), **reduced(np.mean), "tail": reduced(lambda v: np.quantile(v, TAIL))}

    def differences(self, *, kind: str | None = None, pooled: bool = False) -> pd.DataFrame:
        """Each controller's percentage error less that of each earlier one, with paired 95 % intervals.

        The mean has Student's interval. The 90th percentile has a bootstrap one, from 20 episodes on.

        Args:
            kind: Keep only episodes of this kind.
            pooled: Take all cases together. Their episodes of one seed are not independent, and count as one.
        """
        rows = self._of_kind(kind)
        columns = {name: [f"mape_{name}"] for name in self.task.tracked}
        if len(columns) > 1:
            columns["sum"] = [f"mape_{name}" for name in self.task.tracked]
        entries = []
        for case, part in [("all", rows)] if pooled and len(rows) else rows.groupby("case", sort=False):
            arms = dict(iter(part.groupby("controller", sort=False)))
            for (baseline, before), (controller, after) in combinations(arms.items(), 2):
                for output, names in columns.items():
                    difference = _paired(_errors(after, names), _errors(before, names))
                    entries.append((case, controller, baseline, output, *difference))
        figures = [f"{name}{end}" for name in ("mean", "tail") for end in ("", "_low", "_high")]
        return pd.DataFrame(entries, columns=["case", "controller", "baseline", "output", *figures])

    def table(self, *, kind: str | None = None) -> tuple[list[str], list[list[Any]]]:
        """A header, and the main figures of each case and controller."""
        tracked, minimised = self.task.tracked, [self.task.minimise] if self.task.minimise else []
        header = ["case", "controller", "episodes", *(f"{name} %" for name in tracked)]
        header += [*(f"{name} % (p90)" for name in tracked), "settling s (p90)", "travel", "over limit s"]
        rows, lines = self._of_kind(kind), []
        for (case, controller), part in rows.groupby(["case", "controller"], sort=False):
            mean = self.figures(part)
            values = [*mean["mape"].values(), *mean["tail"]["mape"].values(), mean["tail"]["settling_s"]]
            values += [mean["valve_travel"], mean["violation_s"], *mean.get("total", {}).values()]
            lines.append([case, controller, len(part), *map(figure_text, values)])
        return header + [f"total {name}" for name in minimised], lines

    def difference_table(
        self, *, kind: str | None = None, pooled: bool = False
    ) -> tuple[list[str], list[list[Any]]]:
        """A header, and the `differences` in the error summed over the outputs."""
        rows = self.differences(kind=kind, pooled=pooled)
        summed = rows[rows["output"] == "sum"] if len(self.task.tracked) > 1 else rows
        return ["case", "controller", "less", "mean", "90th percentile"], [
            [row["case"], row["controller"], row["baseline"], _interval(row, "mean"), _interval(row, "tail")]
            for row in summed.to_dict("records")
        ]

    def _of_kind(self, kind: str | None) -> pd.DataFrame:
        if kind is None:
            return self.episodes
        check_choice("kind of episode", kind, KINDS)
        return self.episodes[self.episodes["kind"] == kind]

    def __repr__(self) -> str:
        header, lines = self.table()
        return pd.DataFrame(lines, columns=header).to_string(index=False)


def figure_text(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"


def _interval(row: Any, name: str) -> str:
    """The ``mean`` or ``tail`` of a row of `Evaluation.differences`, with its interval."""
    value, low, high = (row[name + end] for end in ("", "_low", "_high"))
    return f"{value:+.3f}" + ("" if np.isnan(low) else f" ({low:+.3f} to {high:+.3f})")


def _errors(rows: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """The sum of these columns, as seeds by cases. It is NaN where an episode is left out."""
    summed = rows.assign(error=rows[columns].sum(axis=1))
    return summed.pivot(index="seed", columns="case", values="error").to_numpy()


def _paired(after: np.ndarray, before: np.ndarray) -> tuple[float, ...]:
    """The differences in the mean and in the tail of two tables of `_errors`, each with its interval."""
    from scipy.special import stdtrit

    change, count = after - before, len(after)
    mean, half, tails = float(np.nanmean(change)), np.nan, [np.nan, np.nan]
    if count > 1:
        spread = np.nansum(change - mean, axis=1).std(ddof=1) * np.sqrt(count) / np.isfinite(change).sum()
        half = float(stdtrit(count - 1, 0.975) * spread)
    if count >= _FEWEST_FOR_TAIL:
        rng, batch = np.random.default_rng(0), max(1, min(_RESAMPLES, 2_000_000 // after.size))
        picks = (rng.integers(count, size=(batch, count)) for _ in range(-(-_RESAMPLES // batch)))
        resampled = np.concatenate([_tails(after[pick]) - _tails(before[pick]) for pick in picks])
        tails = np.quantile(resampled, [0.025, 0.975]).tolist()
    return mean, mean - half, mean + half, (_tails(after[None]) - _tails(before[None])).item(), *tails


def _tails(tables: np.ndarray) -> np.ndarray:
    """The tail quantile of each table. NumPy's ``nanquantile`` would loop over them in Python."""
    ordered = np.sort(tables.reshape(len(tables), -1), axis=1)
    position, rows = TAIL * (np.isfinite(ordered).sum(axis=1) - 1), np.arange(len(tables))
    below, above = ordered[rows, position.astype(int)], ordered[rows, np.ceil(position).astype(int)]
    return below + position % 1 * (above - below)
