"""A review in words and tables. Printing these loads no plotting library."""

from lumen_id.datasets.internal import counted
from lumen_id.diagnosis import RunReview
from lumen_id.diagnosis.internal import amount, seconds

Table = tuple[list[str], list[list[object]]]
# The metrics of each channel in a hold, and their digits.
_OF_A_HOLD = {"mean": 5, "roughness": 3, "oscillation_frequency": 3, "oscillation_amplitude": 3}


def headline(run: RunReview) -> str:
    """The verdict and its grounds, without repeating a finding."""
    if not run.findings:
        return f"{run.verdict}. {run.reason}"
    first = next((finding for finding in run.findings if finding.decisive), run.findings[0])
    where = f"{counted(len(run.findings), 'finding')}, first in {first.channel} at {seconds(first.start_s)}."
    return f"{run.verdict}. {where}{run.reason.removeprefix(first.text)}"


def phase_table(run: RunReview) -> Table:
    """A row for each phase with its own metrics, and one for the whole firing."""
    spans = {phase.name: [seconds(phase.start_s), seconds(phase.end_s)] for phase in run.phases}
    own = [m for m in run.metrics if m.name != "duration" and m.name.rpartition(".")[2] not in _OF_A_HOLD]
    rows: list[list[object]] = []
    for phase in dict.fromkeys([*spans, *(metric.phase for metric in own)]):
        texts = [f"{_spoken(m.name)} {amount(m.value, m.unit, 4)}" for m in own if m.phase == phase]
        rows.append([phase, *spans.get(phase, ["", ""]), ", ".join(texts)])
    return ["Phase", "From", "To", "Metrics"], rows


def _spoken(name: str) -> str:
    channel, _, quantity = name.rpartition(".")
    return f"{quantity.replace('_', ' ')} {channel}".rstrip()


def hold_table(run: RunReview, most: int | None = None) -> Table:
    """A row for each hold and each of the first sensors."""
    texts = {(m.phase, *m.name.rsplit(".", 1)): (m.value, m.unit) for m in run.metrics}
    rows: list[list[object]] = []
    for phase in run.phases:
        for name in list(run.sensors)[:most]:
            if (phase.name, name, "mean") in texts:
                found = [(texts.get((phase.name, name, key)), digits) for key, digits in _OF_A_HOLD.items()]
                rows.append(
                    [phase.name, name, *(amount(*own, digits) if own else "" for own, digits in found)]
                )
    return ["Hold", "Channel", "Mean", "Roughness (RMS)", "Oscillation", "Its amplitude"], rows
