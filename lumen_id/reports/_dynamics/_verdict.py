"""The verdict that a fit left in a model's summary, in words and on a page."""

from collections.abc import Mapping
from typing import Any

from lumen_id.reports._page import Page

_WORDS = {"good": "good", "poor": "poor", "undecided": "the data cannot say"}
_LISTED = 10


def is_doubted(summary: Mapping[str, Any]) -> bool:
    """Whether the fit gave a verdict other than good. Older files have none."""
    return summary.get("verdict", "good") != "good"


def verdict_line(summary: Mapping[str, Any]) -> str:
    """The verdict and its reason, or "" if there is none."""
    if "verdict" not in summary:
        return ""
    return f"The fit's verdict: {_WORDS[summary['verdict']]}. {summary.get('reason', '')}".strip()


def fit_notes(summary: Mapping[str, Any]) -> list[str]:
    """Which candidate won, and which static gains are not determined."""
    notes = []
    if winner := summary.get("winner"):
        second = summary.get("runner_up")
        notes.append(f"The fit chose: {winner}." + f" Next came: {second}." * bool(second))
    if gains := summary.get("undetermined_gains"):
        listed = [f"'{source}' to '{output}'" for output, source in gains[:_LISTED]]
        more = f", and {len(gains) - _LISTED} more" * (len(gains) > _LISTED)
        notes.append(f"The data do not determine these static gains: {', '.join(listed)}{more}.")
    return notes


def add_fit_verdict(
    page: Page, summary: Mapping[str, Any], units: Mapping[str, str], *, warned: bool
) -> None:
    """Add the verdict, and the held-out errors of the outputs in ``units``. A ``warned`` page gets no green."""
    if not (line := verdict_line(summary)):
        return
    if is_doubted(summary):
        page.verdict(line, good=None if summary["verdict"] == "undecided" else False)
    elif warned:
        page.text(line)
    else:
        page.verdict(line, good=True)
    errors, ranges, arx = (summary.get(key) or {} for key in ("held_out", "held_out_interval", "arx"))
    rows = [
        [name, unit, _error(errors.get(name)), _error(*ranges.get(name) or [None]), _error(arx.get(name))]
        for name, unit in units.items()
    ]
    header = ["output", "unit", "RMS error held out", "its interval", "ARX on the same data"]
    if len(rows) > _LISTED:
        with page.folded("The fit's errors on held-out data"):
            page.table(header, rows)
    else:
        page.table(header, rows)
    for note in fit_notes(summary):
        page.text(note)


def _error(*values: float | None) -> str:
    known = all(value is not None and value >= 0 for value in values)
    return " to ".join(f"{value:.3g}" for value in values) if known else "not known"
