"""A design's predictions in words, for the terminal and for its report."""

from collections import Counter

from lumen_id.control import DesignedController
from lumen_id.control.internal import REACHED


def design_table(controller: DesignedController) -> tuple[list[str], list[list[object]]]:
    """A header, and a row for each situation that was simulated."""
    names, limited = controller.tracked, bool(controller.task.enforced)
    header = [
        "predicted on the model",
        *(f"{name} (%)" for name in names),
        *(f"PI's {name}" for name in names),
    ]
    rows: list[list[object]] = []
    for row in controller.summary["situations"]:
        errors = [f"{row[whose][name]:.2f}" for whose in ("error", "pi_error") for name in names]
        after = "" if row["found_after_s"] is None else f", within {row['found_after_s']:.3g} s"
        found = ", ".join(row["found"]) + after if row["found"] else "nothing"
        rows.append([row["situation"], *errors, *[f"{row['over_limit']:.1f}"] * limited, found])
    return [*header, *["over a limit (%)"] * limited, "the monitor finds"], rows


def design_lines(controller: DesignedController) -> list[str]:
    """A sentence on the margins, and one on the set points."""
    margins, points = controller.summary["margins"], controller.summary["setpoints"]
    both, counts = margins["together"], Counter(point["status"] for point in points)
    others = [
        f"{count / len(points):.0%} are {status}" for status, count in counts.items() if status != REACHED
    ]
    return [
        f"On the model, in the middle {margins['share_of_setpoints']:.0%} of the set points' range, "
        f"the loop settles with {both['gain']:g} times the gain and {both['dead_time_s']:.3g} s more "
        f"dead time together. Its gain margin is at least {margins['gain']:.2g}, and its delay margin at least "
        f"{margins['dead_time_s']:.3g} s.",
        f"Of the set points, {' and '.join(others)}."
        if others
        else "Every set point is within reach and the logs.",
    ]
