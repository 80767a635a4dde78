"""The commands around a fit: ``advise``, ``compare``, ``predict`` and ``validate``."""

import argparse
import math
from functools import partial

from lumen_id._families import learned_families
from lumen_id.cli._batch import Batch
from lumen_id.cli._options import (
    Commands,
    add_channels,
    add_command,
    add_effort,
    add_workers,
    names,
    print_json,
    print_table,
    workers,
)
from lumen_id.cli._reading import add_data, exit_status, read_data


def register(commands: Commands) -> None:
    advise = add_command(commands, "advise", _advise)
    compare = add_command(commands, "compare", _compare)
    predict = add_command(commands, "predict", _predict)
    validate = add_command(commands, "validate", _validate)
    for parser in (advise, compare):
        add_data(parser)
        add_channels(parser, required=True)
    for parser in (predict, validate):
        parser.add_argument("model", metavar="MODEL")
        add_data(parser, many=parser is validate)
    for parser in (advise, compare, validate):
        parser.add_argument("--json", action="store_true", help="print the results as JSON")
    for parser in (compare, validate):
        parser.add_argument("--report", metavar="FILE.html", help="draw the results")

    compare.add_argument(
        "--models", type=names, default=",".join(learned_families(slow=False)), metavar="A,B",
        help=f"any of {', '.join(learned_families())} (default: %(default)s)",
    )  # fmt: skip
    add_effort(compare)
    compare.add_argument("--out", metavar="model.nc", help="fit the winner to all the data, and save it")
    add_workers(compare)

    warmup = "set the state from the first N measured samples"
    predict.add_argument(
        "--warmup", type=int, default=0, metavar="N", help=f"{warmup} (default: start at rest)"
    )
    predict.add_argument(
        "--interval", type=float, nargs="?", const=0.95, metavar="LEVEL",
        help="add prediction intervals (0.95 unless given), and a flag outside the training region",
    )  # fmt: skip
    predict.add_argument("--out", required=True, metavar="OUT", help="a .csv or .nc file")
    validate.add_argument(
        "--warmup", type=int, metavar="N", help=f"{warmup} (default: a tenth, up to about 50)"
    )
    validate.add_argument("--horizon", type=int, default=100, metavar="K", help="look up to K samples ahead")


def _advise(arguments: argparse.Namespace) -> None:
    """Check logs before a fit: weak or collinear excitation, dead times and feedback."""
    from lumen_id.fitting import advise

    advice = advise(
        read_data(arguments), inputs=arguments.inputs, outputs=arguments.outputs, health=arguments.health
    )
    if arguments.json:
        print_json(advice.to_json())
        return
    print_table(
        ["input", "moves", "levels", "bandwidth [Hz]", "order", "redundant", "feedback"],
        [
            [*row[:-2], f"{row[-2]:.0%}", f"{row[-1]:.0%}"]
            for row in advice.inputs.to_dataframe().itertuples()
        ],
    )
    print()
    print_table(
        ["dead time [s]", *advice.dead_times["input"].values],
        [
            [name, *("unclear" if math.isnan(seconds) else seconds for seconds in row)]
            for name, row in zip(advice.dead_times["output"].values, advice.dead_times.values, strict=True)
        ],
    )
    print()
    for finding in advice.findings:
        print(f"{'Problem' if finding.serious else 'Note'}: {finding.message}")
    if advice.ok:
        print("Nothing stands in the way of a fit.")


def _compare(arguments: argparse.Namespace) -> None:
    """Fit several model families, and rank them on held-out runs."""
    from lumen_id.fitting import compare, fit

    runs = read_data(arguments)
    with workers(arguments) as pool:
        options = {
            name: getattr(arguments, name) for name in ("inputs", "outputs", "health", "seed", "effort")
        }
        comparison = compare(runs, families=arguments.models, workers=pool, **options)
        if arguments.out:
            fit(runs, family=next(iter(comparison.validations)), workers=pool, **options).save(arguments.out)
    if arguments.report:
        from lumen_id.reports import comparison_report

        comparison_report(comparison, arguments.report)
    if arguments.json:
        print_json(comparison.to_json())
        return
    print_table(*comparison.table())
    for family, reason in comparison.failures.items():
        print(f"Not ranked: {family}. {reason}")


def _predict(arguments: argparse.Namespace) -> int:
    """Run a model freely over the inputs of a log."""
    from lumen_id.datasets import write_table
    from lumen_id.fitting.internal import predict_run
    from lumen_id.models import load_model

    model, runs = load_model(arguments.model), read_data(arguments, skip_bad=True)
    batch = Batch(runs, partial(predict_run, model, warmup=arguments.warmup, interval=arguments.interval))
    write_table(batch.results(), arguments.out)
    return batch.exit_status()


def _validate(arguments: argparse.Namespace) -> int:
    """Measure a model's errors by output and horizon, and test its residuals."""
    from lumen_id.fitting import validate
    from lumen_id.fitting.internal import WHITE
    from lumen_id.models import load_model

    model, runs = load_model(arguments.model), read_data(arguments, skip_bad=True)
    validation = validate(model, runs, warmup=arguments.warmup, horizon=arguments.horizon)
    if arguments.report:
        from lumen_id.reports import validation_report

        validation_report(validation, arguments.report)
    if arguments.json:
        print_json(validation.to_json())
    else:
        for warning in validation.warnings:
            print(warning if warning in validation.unassessed else f"Warning: {warning}")
        print_table(*validation.table())
        print()
        errors = validation.horizon
        print_table(
            ["RMS error, samples ahead", *errors["horizon"].values],
            [[name, *row] for name, row in zip(errors["output"].values, errors.values.T, strict=True)],
        )
        print()
        for note in validation.notes or [WHITE]:
            print(f"Note: {note}")
    return 1 if validation.failures or validation.unassessed else exit_status(runs)
