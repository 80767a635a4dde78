"""What a diagnoser's data support, in words."""

from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import BIAS, kind_of

_IN_UNITS = ("bias", "drift", "noise")  # the modes whose size has the sensor's unit


def support_lines(diagnoser: MonitorDesign) -> list[str]:
    """Its detectors, step and false-alarm rate, the smallest faults that it finds, and which look alike."""
    summary, step = diagnoser.summary, diagnoser.model.ports.dt
    rate = f"{100 * summary['false_alarm_rate']:.3g} % of healthy samples"
    lines = [f"False alarms: calibrated for {rate}, from {summary['held_out_samples']} held-out ones."]
    if "detectors" not in summary:  # an older file states no more
        return lines
    low, high = (f"{100 * end:.2g}" for end in summary["false_alarm_interval"])
    lines[0] += f" The healthy data support {low} to {high} %."
    averaging = f", the mean of {diagnoser.stride} samples" * (diagnoser.stride > 1)
    lines = [f"Detectors: {', '.join(summary['detectors'])}. Time step: {step:g} s{averaging}.", *lines]
    if not diagnoser.vouches:
        lines.append(
            "A plant that fails to respond might pass, so no run will be called healthy. Add healthy runs."
        )
    if model := diagnoser.run_wise:
        lines.append(
            f"The runs repeat one sequence. At the end of each phase a run is compared with {model.family.runs} "
            f"healthy ones, which may accuse {100 * model.rate:.2g} % of healthy runs."
            + " That test alone judges a run that follows the sequence, and names its fault."
            * model.leads
        )
    if diagnoser.recogniser:
        lines.append(f"Plain classifier of the labels: {diagnoser.recogniser.method}.")
    units = {BIAS.prefix + channel.name: channel.unit for channel in diagnoser.model.ports.outputs}
    lines.append("Smallest faults that it would find:")
    for name, sizes in summary["smallest_faults"].items():
        listed = (_size(mode, size, units.get(name, "")) for mode, size in sizes.items())
        lines.append(f"  {name}: {', '.join(listed)}")
    return lines + [f"It cannot tell apart: {', '.join(group)}." for group in summary["inseparable"]]


def _size(mode: str, size: float, unit: str) -> str:
    kind = kind_of(mode)
    value = f"{100 * size:.2g} %" if mode == "gain" else f"{size:.2g} {unit * (mode in _IN_UNITS)}".rstrip()
    return f"{mode} {value}{' per s' * bool(kind and kind.grows)}"
