"""The review as a page to work in."""

import numpy as np

from lumen_id._arguments import instance
from lumen_id._files import PathLike
from lumen_id.datasets import channel_matrix
from lumen_id.datasets.internal import counted, numeric_channels
from lumen_id.diagnosis import Review, RunReview
from lumen_id.diagnosis.internal import FEWEST_FIRINGS, seconds
from lumen_id.reports._page import Page
from lumen_id.reports._plots._panels import BLUE, GREEN, GREY, ORANGE, RED, Band, Jump, Panel, Span, Trace
from lumen_id.reports._review._text import headline, hold_table, phase_table

_GOOD = {"normal": True, "abnormal": False, "undecided": None}
_MOST_PLOTTED = 12  # firings
_LISTED = 6  # findings or trends before the rest are folded away
_DETAILED = 8  # channels with findings, which are thinned least
_PHASE_COLOURS = {"start": ORANGE, "ramp": GREY, "shutdown": GREY}
_BAND_COLOURS = {"family": GREEN, "prediction": ORANGE, "model": GREY}


def review_report(review: Review, path: PathLike) -> None:
    """Write what `review` found as one page, with each firing's plots over its family's band, and the trends."""
    runs = instance("The first argument", review, Review).runs
    page = Page(f"Review of {runs[0].name if len(runs) == 1 else counted(len(runs), 'firing')}")
    if len(runs) > 1:
        counts = {verdict: sum(run.verdict == verdict for run in runs) for verdict in _GOOD}
        good = False if counts["abnormal"] else None if counts["undecided"] else True
        page.verdict(
            ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count) + ".", good=good
        )
        page.table(["Firing", "Verdict", "Why"], [(run.name, run.verdict, run.reason) for run in runs])
        runs = abnormal_first(runs)
    if len(runs) > _MOST_PLOTTED:
        page.text(f"{_MOST_PLOTTED} firings follow, the abnormal first. Review another alone for its plots.")
    for number, run in enumerate(runs[:_MOST_PLOTTED]):
        if len(runs) == 1:
            _add_firing(page, run, "firing")
            continue
        with page.folded(f"{run.name}: {run.verdict}", shown=number == 0):
            _add_firing(page, run, f"firing {number}")
    _add_trends(page, review)
    page.save(path)


def abnormal_first(runs: list[RunReview]) -> list[RunReview]:
    return sorted(runs, key=lambda run: (run.verdict != "abnormal", not run.findings))


def _add_jumps(page: Page, jumps: list[Jump], axis: str) -> None:
    page.jumps(jumps[:_LISTED], axis=axis)
    if len(jumps) > _LISTED:
        with page.folded(f"{len(jumps) - _LISTED} more"):
            page.jumps(jumps[_LISTED:], axis=axis, first=_LISTED + 1)


def _add_firing(page: Page, run: RunReview, axis: str) -> None:
    text = headline(run)
    page.verdict(text[0].upper() + text[1:], good=_GOOD[run.verdict])
    for note in run.notes:
        page.text(note)
    with page.folded("Phases, metrics and sensors", shown=not run.findings):
        _add_metrics(page, run)
    if run.findings:
        page.heading("Findings, in the order in which they began")
        colours = [RED if finding.decisive else ORANGE for finding in run.findings]
        jumps = [
            Jump(f.text, f.start_s, f.end_s, f.channel, c) for f, c in zip(run.findings, colours, strict=True)
        ]
        _add_jumps(page, jumps, axis)
    add_channels(page, run, axis)


def add_channels(page: Page, run: RunReview, axis: str, opening: str = "") -> None:
    with_findings = list(dict.fromkeys(finding.channel for finding in run.findings))
    names = dict.fromkeys([*with_findings, *run.sensors, *numeric_channels(run.run, "command")])
    panels = [_panel(run, name, name in with_findings[:_DETAILED]) for name in names]
    caption = "Channels with findings come first. A bar marks each finding, and shading the transient phases."
    if any(envelope.source == "family" for envelope in run.envelopes):
        caption += " The family's band holds every baseline firing, aligned to this one's events."
    page.plots(opening + caption, run.run["time"].values, panels, axis=axis)


def _add_metrics(page: Page, run: RunReview) -> None:
    page.table(*phase_table(run))
    if run.events:
        page.table(
            ["Event", "Time"], [(n, seconds(t) if np.isfinite(t) else "none") for n, t in run.events.items()]
        )
    header, rows = hold_table(run)
    if rows:
        with page.folded("Each channel's steady mean, roughness and dominant oscillation"):
            page.table(header, rows)
    problems = [(name, state) for name, state in run.sensors.items() if state != "ok"]
    page.text(f"{len(run.sensors) - len(problems)} of {counted(len(run.sensors), 'sensor')} are ok.")
    if problems:
        page.table(["Sensor", "State"], problems)


def _panel(run: RunReview, name: str, detailed: bool) -> Panel:
    values = channel_matrix(run.run, [name])[:, 0]
    traces, time = [Trace("firing", values)], run.run.variables["time"].values
    for channel, level, samples in run.red_lines:
        if channel == name:
            traces.append(Trace("red line", [level, level], RED, "dashed", time[samples][[0, -1]]))
    bands = [
        Band(e.source, e.low, e.high, _BAND_COLOURS[e.source], e.time)
        for e in run.envelopes
        if e.channel == name
    ]
    spans = [Span(p.start_s, p.end_s, p.name, _PHASE_COLOURS.get(p.kind, "")) for p in run.phases]
    spans += [Span(at, at, event, GREY) for event, at in run.events.items() if np.isfinite(at)]
    for finding in (finding for finding in run.findings if finding.channel == name):
        colour = RED if finding.decisive else ORANGE
        spans += [
            Span(finding.start_s, finding.end_s, "", colour, bar=True),
            Span(finding.start_s, finding.start_s, "", colour),
        ]
    return Panel(
        name, traces, run.run.variables[name].attrs.get("units", ""), bands, spans, detailed=detailed
    )


def _add_trends(page: Page, review: Review) -> None:
    history, trends = review.history, {trend.metric: trend for trend in review.trends}
    numbers = history["time"].values
    if len(numbers) < 2:
        return
    page.heading("Trends over the campaign")
    if len(numbers) < FEWEST_FIRINGS:
        page.text(f"It takes {FEWEST_FIRINGS} firings to tell a trend from scatter.")
    elif not trends:
        page.text("No metric drifts or changes by more than its scatter explains.")
    _add_jumps(
        page, [Jump(t.text, numbers[0], numbers[-1], t.metric, ORANGE) for t in review.trends], "campaign"
    )
    with page.folded(f"The firings, oldest first by {review.order}"):
        page.table(["Number", "Firing"], list(enumerate(history["firing"].values, 1)))
    panels = {}
    for key in dict.fromkeys([*trends, *(str(key) for key in history.data_vars if key != "firing")]):
        traces, spans = [Trace("metric", history.variables[key].values, BLUE, "joined dots")], []
        if trend := trends.get(key):
            stepped = np.where(numbers < trend.firing, trend.before, trend.after)
            known = numbers[np.isfinite(history.variables[key].values)]
            fitted = np.interp(
                numbers, [trend.firing, known[-1]], [trend.before, trend.after], np.nan, np.nan
            )
            traces.append(Trace(trend.kind, stepped if trend.kind == "change" else fitted, ORANGE, "dashed"))
            spans = [Span(trend.firing, trend.firing, "", ORANGE)] * (trend.kind == "change")
        panels[key] = Panel(key, traces, history.variables[key].attrs["units"], spans=spans, height=110)
    caption = "Each metric against the firing's number."
    page.plots(caption, numbers, [panels.pop(key) for key in trends], axis="campaign", x_label="firing")
    with page.folded(f"{counted(len(panels), 'metric')} without a trend"):
        page.plots(caption, numbers, list(panels.values()), axis="campaign", x_label="firing")
