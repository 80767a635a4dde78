"""The commands around a fit: ``advise``, ``compare``, ``predict`` and ``validate``."""

import argparse
import math
from functools import partial

from lumen_id import fitting, models, reports
from lumen_id._families import learned_families
from lumen_id.cli._batch import write_each
from lumen_id.cli._options import (
    Commands,
    add_channels,
    add_command,
    add_effort,
    add_results,
    add_workers,
    keywords,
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
    advise.add_argument("--json", action="store_true", help="print the results as JSON")
    for parser in (compare, validate):
        add_results(parser)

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
    advice = fitting.advise(read_data(arguments), **keywords(arguments, "inputs", "outputs", "health"))
    if arguments.json:
        print_json(advice.to_json())
        return
    print_table(
        ["input", "moves", "levels", "bandwidth [Hz]", "order", "redundant", "feedback"],
        [
            [*figures, f"{redundant:.0%}", f"{feedback:.0%}"]
            for *figures, redundant, feedback in advice.inputs.to_dataframe().itertuples()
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
    runs = read_data(arguments)
    with workers(arguments) as pool:
        options = keywords(arguments, "inputs", "outputs", "health", "seed", "effort")
        comparison = fitting.compare(runs, families=arguments.models, workers=pool, **options)
        if arguments.out:
            best = fitting.fit(runs, family=next(iter(comparison.validations)), workers=pool, **options)
            best.save(arguments.out)
    if arguments.report:
        reports.comparison_report(comparison, arguments.report)
    if arguments.json:
        print_json(comparison.to_json())
        return
    print_table(*comparison.table())
    for family, reason in comparison.failures.items():
        print(f"Not ranked: {family}. {reason}")


def _predict(arguments: argparse.Namespace) -> int:
    """Run a model freely over the inputs of a log."""
    from lumen_id.fitting.internal import predict_run

    model, runs = models.load_model(arguments.model), read_data(arguments, skip_bad=True)
    work = partial(predict_run, model, warmup=arguments.warmup, interval=arguments.interval)
    return exit_status(runs, write_each(runs, work, arguments.out))


def _validate(arguments: argparse.Namespace) -> int:
    """Measure a model's errors by output and horizon, and test its residuals."""
    from lumen_id.fitting.internal import WHITE

    model, runs = models.load_model(arguments.model), read_data(arguments, skip_bad=True)
    validation = fitting.validate(model, runs, warmup=arguments.warmup, horizon=arguments.horizon)
    if arguments.report:
        reports.validation_report(validation, arguments.report)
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
