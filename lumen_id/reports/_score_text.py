"""Campaign scores in words and as tables. Printing these loads no plotting library."""

import numpy as np

from lumen_id.diagnosis import Scores


def score_summary(scores: Scores) -> str:
    """The campaign in a sentence or two."""
    events, false_alarms = scores.events, scores.counts["false_alarms"]
    healthy = f"False alarms: {false_alarms} in {scores.healthy_hours:.3g} healthy hours."
    if scores.undecided_share > 0:
        healthy += f" Undecided: {_percent(scores.undecided_share)} of the samples."
    if not events:
        return f"No run has a fault. {healthy}"
    detected, right = sum(event.detected for event in events), sum(event.right for event in events)
    delay = scores.overall.median_delay
    speed = f", with a median delay of {delay:.3g} s" if np.isfinite(delay) else ""
    return f"Of {len(events)} faults, {detected} were detected{speed}, and {right} named rightly. {healthy}"


def score_tables(scores: Scores) -> list[tuple[list[str], list[list[object]]]]:
    """The header and rows of the overall figures, and of those by fault."""
    overall: list[list[object]] = [
        ["Total", number(scores.total), "mean of the next three, with 1 minus the first"],
        ["False-alarm rate", _percent(scores.false_alarm_rate), "healthy samples with an alarm"],
        ["Detection rate", _percent(scores.detection_rate), "faulty samples with an alarm"],
        ["Undecided", _percent(scores.undecided_share), "of all samples; a faulty one counts as missed"],
        ["Isolation accuracy", _percent(scores.isolation_accuracy), "of those, named rightly"],
        ["Group accuracy", _percent(scores.group_accuracy), "of those, in the reported group"],
        ["DX total", number(scores.dx_total), "the total, with the true fault's mean probability"],
        [
            "False alarms per hour",
            number(scores.false_alarms_per_hour),
            f"95 % upper bound: {number(scores.false_alarms_per_hour_bound)}",
        ],
    ]
    faults: list[list[object]] = [
        [
            kind,
            figures.events,
            _percent(figures.detected),
            _percent(figures.named),
            number(figures.median_delay),
            number(figures.smallest_detectable_size),
        ]
        for kind, figures in scores.by_fault.items()
    ]
    header = ["Fault", "Events", "Detected", "Named", "Median delay (s)", "Smallest detectable size"]
    return [(["Figure", "Value", "Meaning"], overall), *([(header, faults)] if faults else [])]


def number(value: float) -> str:
    return "-" if np.isnan(value) else "none" if np.isinf(value) else f"{value:.3g}"


def _percent(share: float) -> str:
    return "-" if np.isnan(share) else f"{100 * share:.4g} %"
