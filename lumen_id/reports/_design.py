"""The report of a controller's design."""

import numpy as np

from lumen_id._arguments import opened
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control import DesignedController, load_controller
from lumen_id.control.internal import REACHED, SHARES, example
from lumen_id.reports._design_text import design_lines, design_table
from lumen_id.reports._page import Page
from lumen_id.reports._plots._panels import BLUE, GREEN, GREY, ORANGE, RED

_MARKS = {
    REACHED: (GREEN, "o"),
    "outside the logs": (ORANGE, "s"),
    "beyond a limit": (RED, "^"),
    "out of reach": (RED, "x"),
}


def design_report(controller: DesignedController | PathLike, path: PathLike) -> None:
    """Write what a design predicts as one HTML page: tracking, faults, margins, reach, and the next test."""
    controller = opened(controller, DesignedController, load_controller, "controller")
    if not controller.summary:
        raise LumenError(
            "This controller was designed without predictions. Design it again with predict=True."
        )
    summary, page = (
        controller.summary,
        Page(f"Design of the {controller.kind} for {', '.join(controller.tracked)}"),
    )
    margins, reach = design_lines(controller)
    usual, reached = (
        summary["situations"][0],
        all(point["status"] == REACHED for point in summary["setpoints"]),
    )
    ours, theirs = (
        " / ".join(f"{error:.2f}" for error in usual[whose].values()) for whose in ("error", "pi_error")
    )
    page.verdict(
        f"The predicted error is {ours} %, where a tuned PI has {theirs} %. {reach}",
        good=False
        if not reached or summary["margins"]["share_of_setpoints"] < SHARES[0]
        else controller.model.summary.get("verdict") == "good" or None,
    )
    page.text(
        "Every figure here comes from simulations of the model, with its sensors' noise and the uncertainty of its "
        "fit. The plant will do somewhat worse. Errors are mean absolute ones, in percent of the set point. Faults "
        "begin 40 % into an episode."
    )
    page.heading("Tracking, and faults")
    page.table(*design_table(controller))
    add_example(page, controller)
    page.heading("Margins")
    page.text(margins)
    page.heading("Set points")
    _add_reach(page, controller)
    page.heading("Which test to run next")
    for advice in summary["advice"]:
        page.text(advice)
    page.heading("The controller")
    _add_parts(page, controller)
    page.save(path)


def add_example(page: Page, controller: DesignedController) -> None:
    outcomes, tracked = example(controller), controller.tracked
    rows, names = controller.task.tracked_among(controller.sensors), [*tracked, *controller.commands]
    with page.figure(
        "An episode in which the plant ages. Set points are dashed.", len(names), row_height=1.5
    ) as axes:
        for kind, outcome in outcomes.items():
            time = controller.dt * np.arange(len(outcome.truth))
            for axis, name, values in zip(
                axes[:, 0], names, [*outcome.truth.T[rows], *outcome.commands.T], strict=True
            ):
                axis.plot(
                    time, values, color=BLUE if kind == controller.kind else GREY, label=kind, linewidth=1
                )
                axis.set_ylabel(name)
        for axis, values in zip(axes[:, 0], outcome.references.T, strict=False):
            axis.plot(time, values, "k--", linewidth=0.8)
        axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        axes[-1, 0].set_xlabel("time, s")


def _add_reach(page: Page, controller: DesignedController) -> None:
    points, plant = controller.summary["setpoints"], controller.blueprint.plant
    logged = plant.region.outputs[:, controller.task.tracked_among(controller.sensors)], plant.region.inputs
    sides = zip(("setpoint", "commands"), (controller.tracked, controller.commands), logged, strict=True)
    caption = "Set points over the task's range, and the commands that hold them or come nearest. The logs are grey."
    with page.figure(caption, 1, 2, row_height=3.2, share_x=False) as axes:
        for axis, (key, names, samples) in zip(axes[0], sides, strict=True):
            second = min(1, len(names) - 1)
            axis.plot(samples[:, 0], samples[:, second], ".", color=GREY, alpha=0.25, markersize=3)
            for status, (colour, marker) in _MARKS.items():
                if len(own := np.array([point[key] for point in points if point["status"] == status])):
                    axis.plot(own[:, 0], own[:, second], marker, color=colour, label=status, markersize=5)
            axis.set(xlabel=names[0], ylabel=names[second])
        axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)


def _add_parts(page: Page, controller: DesignedController) -> None:
    plan, fit = controller.blueprint, controller.model.summary
    kind = fit.get("winner", f"{controller.model.family} one")
    page.text(f"Call its step every {controller.dt:g} s. Its model is a {kind}.")
    if plan.tuning:
        page.text(
            f"The horizon is {plan.tuning.horizon:.3g} s, the weight of a move {plan.tuning.move_weight:.2g}, and "
            f"the filter's speed {plan.tuning.speed:.2g}."
            + f" It plans {plan.tuning.margin:.1%} clear of each limit."
            * bool(controller.task.enforced)
        )
    page.table(
        ["command", "the task allows", "the logs cover", "it uses"],
        [
            [own[0].name, *(f"{channel.low:.4g} to {channel.high:.4g}" for channel in own)]
            for own in zip(
                controller.task.commands, plan.plant.ports.commands, plan.supported_task.commands, strict=True
            )
        ],
    )
    page.table(
        ["sensor, in order", "unit", "dead time (s)", "noise", "the model's held-out RMS error"],
        [
            [c.name, c.unit, c.delay * controller.dt, c.noise, fit.get("held_out", {}).get(c.name, "")]
            for c in controller.channels
        ],
    )
