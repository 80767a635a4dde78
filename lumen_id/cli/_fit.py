"""The ``fit`` command."""

import argparse

from lumen_id import fitting, models
from lumen_id._errors import LumenError
from lumen_id._families import learned_families
from lumen_id.cli._options import (
    Commands,
    add_channels,
    add_command,
    add_effort,
    add_repeated,
    add_workers,
    assignment,
    keywords,
    names,
    print_table,
    workers,
)
from lumen_id.cli._reading import add_data, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "fit", _fit)
    add_data(parser)
    add_channels(parser, required=False)
    parser.add_argument(
        "--model",
        metavar="FAMILY",
        help=f"{', '.join(learned_families())} (default: all race, but for ensemble)",
    )
    parser.add_argument("--from", dest="start", metavar="MODEL", help="adapt this model to the data")
    others = parser.add_mutually_exclusive_group()
    others.add_argument(
        "--auxiliary",
        type=names,
        metavar="E,F",
        help="other sensors to learn from (default: those that help)",
    )
    others.add_argument(
        "--no-auxiliary",
        dest="auxiliary",
        action="store_const",
        const=[],
        help="learn from the outputs alone",
    )
    add_effort(parser)
    parser.add_argument("--order", type=int, metavar="N", help="fix the number of states, or of NARX lags")
    parser.add_argument("--hidden", type=int, metavar="N", help="fix the number of hidden units")
    add_repeated(parser, "--delay", assignment, "CHANNEL=SECONDS", "a known dead time")
    parser.add_argument(
        "--feedback",
        action=argparse.BooleanOptionalAction,
        help="whether a controller was acting (default: detect)",
    )
    parser.add_argument("--keep-idle", action="store_true", help="do not thin long idling")
    parser.add_argument("--device", default="cpu", help="where an ensemble trains, such as cuda")
    add_workers(parser)
    parser.add_argument("--out", required=True, metavar="model.nc")


def _fit(arguments: argparse.Namespace) -> None:
    """Fit a model to runs, or adapt one to a changed plant."""
    shared = keywords(arguments, "effort", "feedback", "keep_idle", "seed")
    with workers(arguments) as pool:
        if arguments.start:
            start = models.load_model(arguments.start)
            _check_unchanged(arguments, start)
            model = fitting.adapt(start, read_data(arguments), workers=pool, **shared)
        else:
            form = keywords(arguments, "inputs", "outputs", "health", "order", "hidden", "device")
            form |= {
                "family": arguments.model,
                "delays": dict(arguments.delay),
                "auxiliary": arguments.auxiliary,
            }
            model = fitting.fit(read_data(arguments), workers=pool, **form, **shared)
    model.save(arguments.out)
    _print_findings(model)


def _print_findings(model: "models.Model") -> None:
    from lumen_id.reports.internal import fit_notes, verdict_line

    ports, summary = model.ports, model.summary
    print(model, verdict_line(summary), *fit_notes(summary), "", sep="\n")
    bad, figures = {name: found["count"] for name, found in summary["outliers"].items()}, {}
    for name, noise in zip(ports.outputs.names, ports.outputs.array("noise").tolist(), strict=True):
        interval = "{:.3g} to {:.3g}".format(*summary["held_out_interval"][name])
        figures[name] = summary["held_out"][name], interval, summary["arx"][name], noise
    header = (
        "channel",
        "unit",
        "dead time (s)",
        "held-out RMS error",
        "its 95 % interval",
        "ARX's",
        "sensor noise",
    )
    print_table(
        (*header, "bad samples"),
        [
            (c.name, c.unit, c.delay * ports.dt, *figures.get(c.name, [""] * 4), bad.get(c.name, 0))
            for c in (*ports.commands, *ports.outputs)
        ],
    )
    if hasattr(model, "equations"):
        print(f"\n{model.equations()}")


def _check_unchanged(arguments: argparse.Namespace, start: "models.Model") -> None:
    """With --from, the options that shape a model may only repeat what it already is."""
    groups = {"inputs": start.ports.commands, "outputs": start.ports.outputs, "health": start.ports.health}
    for option, group in groups.items():
        given = getattr(arguments, option)
        if given and set(map(str.casefold, given)) != set(map(str.casefold, group.names)):
            raise LumenError(
                f"{arguments.start} has the {option} {','.join(group.names)}. Leave out --{option}."
            )
    if arguments.model not in (None, start.family) or arguments.order or arguments.hidden or arguments.delay:
        raise LumenError(
            f"--from keeps the form of {arguments.start}. Leave out --model, --order, --hidden and --delay."
        )
