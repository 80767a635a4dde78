"""The commands ``track``, ``fit-diagnoser`` and ``diagnose``."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from lumen_id._progress import log
from lumen_id.cli._batch import Batch
from lumen_id.cli._options import Commands, add_command, add_workers, names, workers
from lumen_id.cli._reading import add_data, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "track", _track)
    parser.add_argument("model", metavar="MODEL")
    add_data(parser)
    parser.add_argument("--out", required=True, help="a .csv or .nc file")
    parser.add_argument(
        "--smooth", action="store_true", help="use the whole run for every sample (not causal)"
    )
    parser.add_argument(
        "--factors",
        choices=("auto", "health", "effectiveness", "generic"),
        default="auto",
        help="what to track (default: the model's health inputs, or else generic factors)",
    )
    parser.add_argument("--report", metavar="FILE.html")
    add_workers(parser)

    parser = add_command(commands, "fit-diagnoser", _fit_diagnoser)
    add_data(parser)
    parser.add_argument(
        "--inputs", type=names, metavar="A,B", help="commands (default: u_*; there may be none)"
    )
    parser.add_argument("--outputs", type=names, metavar="C,D", help="sensors (default: the other channels)")
    parser.add_argument("--label", metavar="COLUMN", help="names each sample's fault, or says healthy")
    parser.add_argument("--model", metavar="MODEL", help="a fitted model (default: fit one)")
    parser.add_argument("--valve", type=_valve, action="append", default=[], metavar="NAME=COMMAND:POSITION")
    parser.add_argument(
        "--false-alarm-rate",
        type=float,
        default=1e-4,
        metavar="SHARE",
        help="of healthy samples that may raise an alarm (default: 0.0001)",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", required=True, metavar="diagnoser.nc")
    add_workers(parser)

    parser = add_command(commands, "diagnose", _diagnose)
    parser.add_argument("diagnoser", metavar="DIAGNOSER")
    add_data(parser)
    parser.add_argument("--out", required=True, help="a .csv or .nc file")
    parser.add_argument("--flag", metavar="COLUMN", help="not zero while something outside reports a fault")
    parser.add_argument("--report", metavar="FILE.html")
    add_workers(parser)


def _valve(text: str) -> tuple[str, tuple[str, str]]:
    name, _, channels = text.partition("=")
    command, _, position = channels.partition(":")
    if not name.strip() or not command.strip():
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=COMMAND:POSITION or NAME=COMMAND")
    return name.strip(), (command.strip(), position.strip())


def _track(arguments: argparse.Namespace) -> int:
    """Estimate health factors, sample by sample.

    The exit status is 1 if a run could not be read or was not assessed.
    """
    from lumen_id.datasets import write_table
    from lumen_id.estimators.internal import Tracker
    from lumen_id.models import load_model

    task = Tracker(load_model(arguments.model), smooth=arguments.smooth, factors=arguments.factors)
    runs = read_data(arguments, skip_bad=True)
    batch, results, unassessed = Batch(runs, task), [], []
    with workers(arguments) as chosen:

        def noted() -> Iterator[Any]:
            for result in batch.results(partial(chosen.map, compiled=True)):
                name = result.attrs["name"]
                for group in json.loads(result.attrs["inseparable"]):
                    log.info(f"{name}: these sensors and commands cannot separate {', '.join(group)}.")
                if reason := json.loads(result.attrs["not_assessed"]):
                    log.warning(f"{name}: Not assessed. {reason}")
                    unassessed.append(name)
                results.extend([result] if arguments.report else [])
                yield result

        write_table(noted(), arguments.out)
    if arguments.report:
        from lumen_id.reports import health_report

        health_report(results, arguments.report)
    return batch.exit_status() or int(bool(unassessed))


def _fit_diagnoser(arguments: argparse.Namespace) -> None:
    """Learn healthy behaviour and any labelled faults, and calibrate the alarm."""
    from lumen_id.diagnosis import fit_diagnoser
    from lumen_id.models import load_model

    model = load_model(arguments.model) if arguments.model else None
    with workers(arguments) as chosen:
        diagnoser = fit_diagnoser(
            read_data(arguments),
            inputs=arguments.inputs,
            outputs=arguments.outputs,
            label=arguments.label,
            model=model,
            valves=dict(arguments.valve),
            false_alarm_rate=arguments.false_alarm_rate,
            seed=arguments.seed,
            workers=chosen,
        )
    diagnoser.save(arguments.out)
    ports = diagnoser.model.ports
    for problem in diagnoser.problems:
        print(f"Warning: {problem}")
    print(f"Inputs: {', '.join(ports.commands.names) or 'none'}")
    print(f"Outputs: {', '.join(ports.outputs.names)}")
    print(f"Faults: {', '.join(diagnoser.labels[1:])}")
    if counts := [f"{found['count']} of {name}" for name, found in diagnoser.summary["outliers"].items()]:
        print(f"Bad samples left out: {', '.join(counts)}")


def _diagnose(arguments: argparse.Namespace) -> int:
    """Flag and name faults, sample by sample.

    The exit status is 1 if a run could not be read or was not assessed.
    """
    from lumen_id.datasets import write_table
    from lumen_id.diagnosis import load_diagnoser, status, verdict
    from lumen_id.diagnosis.internal import diagnosing, workers_for

    diagnoser = load_diagnoser(arguments.diagnoser)
    runs = read_data(arguments, skip_bad=True)
    batch, results, verdicts = Batch(runs, diagnosing(diagnoser, flag=arguments.flag)), [], []
    found: list[str] = []
    with workers(arguments) as chosen:

        def noted() -> Iterator[Any]:
            for result in batch.results(workers_for(chosen, sum(runs.lengths)).map):
                verdicts.append(f"{result.attrs['name']}: {verdict(result)}")
                found.append(status(result))
                results.extend([result] if arguments.report else [])
                yield result

        write_table(noted(), arguments.out)
    if arguments.report:
        from lumen_id.reports import diagnosis_report

        diagnosis_report(diagnoser, results, arguments.report)
    print("\n".join(verdicts))
    return batch.exit_status() or int("not assessed" in found)
