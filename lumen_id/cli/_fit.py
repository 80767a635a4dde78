"""The ``fit`` command."""

import argparse

from lumen_id.cli._options import Commands, add_command, add_workers, assignment, names, print_table, workers
from lumen_id.cli._reading import add_data, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "fit", _fit)
    add_data(parser)
    parser.add_argument("--inputs", type=names, metavar="A,B", help="the commands")
    parser.add_argument("--outputs", type=names, metavar="C,D", help="the sensors to predict")
    parser.add_argument("--health", type=names, metavar="E,F", help="logged health factors, for `track` to estimate")
    parser.add_argument("--model", metavar="FAMILY", help="linear, wiener, hammerstein, neural (default), narx or ensemble")
    parser.add_argument("--from", dest="start", metavar="MODEL", help="adapt this model to the data")
    parser.add_argument("--effort", choices=("quick", "normal", "thorough"), default="normal")
    parser.add_argument("--order", type=int, metavar="N", help="fix the number of states, or of NARX lags")
    parser.add_argument("--hidden", type=int, metavar="N", help="fix the number of hidden units")
    parser.add_argument(
        "--delay", type=assignment, action="append", default=[], metavar="CHANNEL=SECONDS", help="a known dead time"
    )
    parser.add_argument(
        "--feedback", action=argparse.BooleanOptionalAction, help="whether a controller was acting (default: detect)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="where an ensemble trains, such as cuda")
    add_workers(parser)
    parser.add_argument("--out", required=True, metavar="model.nc")


def _fit(arguments: argparse.Namespace) -> None:
    """Fit a model to runs, or adapt one to a changed plant."""
    from lumen_id import fitting

    with workers(arguments) as pool:
        model = fitting.fit(
            read_data(arguments),
            inputs=arguments.inputs or (),
            outputs=arguments.outputs or (),
            health=arguments.health or (),
            family=arguments.model or "neural",
            effort=arguments.effort,
            order=arguments.order,
            hidden=arguments.hidden,
            delays=dict(arguments.delay),
            feedback=arguments.feedback,
            seed=arguments.seed,
            device=arguments.device,
            workers=pool,
        )
    model.save(arguments.out)
    print(model)
    ports, held_out = model.ports, model.summary["held_out"]
    print_table(
        ("channel", "unit", "dead time (s)", "held-out RMS error", "sensor noise"),
        [(c.name, c.unit, c.delay * ports.dt, "", "") for c in ports.commands]
        + [(c.name, c.unit, c.delay * ports.dt, held_out[c.name], c.noise) for c in ports.outputs],
    )
