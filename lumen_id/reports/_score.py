"""The report on a scored campaign."""

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.diagnosis import Scores
from lumen_id.reports._page import Page
from lumen_id.reports._score_text import number, score_summary, score_tables

_LISTED = 50


def score_report(scores: Scores, path: PathLike) -> None:
    """Write the verdict, the figures, the confusion matrix, the delays and the mistakes as one HTML file."""
    if not isinstance(scores, Scores):
        raise LumenError(f"A score report needs the result of score(...), not a {type(scores).__name__}.")
    page, wrong = Page("Diagnosis scores"), [event for event in scores.events if not event.right]
    page.verdict(score_summary(scores), good=not (wrong or scores.counts["false_alarms"] or scores.skipped))
    for header, rows in score_tables(scores):
        page.table(header, rows)
    page.heading("Confusion matrix")
    add_confusion(page, scores)
    if scores.events:
        page.heading("Delay")
        _delays(page, scores)
    if wrong:
        page.heading("Faults missed or misnamed")
        page.text(
            f"{len(wrong)} in all" + (f"; the first {_LISTED} follow." if len(wrong) > _LISTED else ".")
        )
        rows = [[e.run, e.fault, e.onset, number(e.size), e.verdict, number(e.delay)] for e in wrong]
        page.table(["Run", "Fault", "Onset (s)", "Size", "Verdict", "Delay (s)"], rows[:_LISTED])
    if scores.skipped:
        page.heading("Runs not scored")
        page.table(["Reason"], [[message] for message in scores.skipped])
    page.save(path)


def add_confusion(page: Page, scores: Scores) -> None:
    counts = scores.confusion
    shares = 100 * (counts / counts.sum("diagnosed")).values
    caption = "Percent of each true label's samples, by diagnosis. A 0 is a share under half a percent."
    with page.figure(caption, row_height=1.4 + 0.3 * len(shares)) as axes:
        plot = axes[0, 0]
        plot.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        for row, column in np.argwhere(shares > 0):
            share = shares[row, column]
            plot.text(column, row, f"{share:.0f}", ha="center", va="center", color="w" if share > 55 else "k")
        plot.set_xticks(range(shares.shape[1]), counts["diagnosed"].values, rotation=40, ha="right")
        plot.set_yticks(range(len(shares)), counts["true"].values)
        plot.set(xlabel="diagnosed", ylabel="true")
        plot.grid(False)


def _delays(page: Page, scores: Scores) -> None:
    kinds, events = list(scores.by_fault), scores.events
    delays, sizes = np.array([[event.delay, event.size] for event in events]).T
    missed, sized = np.isinf(delays), bool((sizes > 0).any())
    longest = max(delays[np.isfinite(delays)].max(initial=0), 0.1)
    delays[missed] = 1.5 * longest
    rows = np.array([kinds.index(event.fault) for event in events])
    caption = "Time from onset to the first alarm. Crosses, on the right, are faults that raised none."
    with page.figure(caption, 1, 1 + sized, row_height=max(2.5, 0.6 + 0.25 * len(kinds))) as axes:
        for plot, heights in zip(axes[0], (rows, np.where(sizes > 0, sizes, np.nan)), strict=False):
            plot.plot(delays[~missed], heights[~missed], "o", alpha=0.5, markersize=4)
            plot.plot(delays[missed], heights[missed], "x", color="C3")
            if longest > 20 * (shortest := delays[delays > 0].min(initial=longest)):
                plot.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(shortest)))
                plot.xaxis.set_major_formatter("{x:g}")
            plot.set(xlabel="delay (s)", xlim=(-0.01, 1.7 * longest))
        axes[0, 0].set_yticks(range(len(kinds)), kinds)
        axes[0, 0].invert_yaxis()
        if sized:
            axes[0, 1].set_ylabel("true size")
