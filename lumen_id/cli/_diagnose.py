"""The commands ``track``, ``fit-diagnoser`` and ``diagnose``."""

import argparse
import json
from functools import partial
from typing import Any

from lumen_id import diagnosis, models, reports
from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.cli._batch import write_each
from lumen_id.cli._options import Commands, add_command, add_repeated, add_workers, keywords, names, workers
from lumen_id.cli._reading import add_data, exit_status, read_data

# The options of a diagnoser that an update keeps.
_SETTINGS = ["inputs", "conditions", "outputs", "model", "time_step", "seed"]
_SETTINGS += ["false_alarm_rate", "false_alarms_per_hour"]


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
    parser.add_argument(
        "--conditions", type=names, metavar="E,F", help="channels that explain the sensors and are not tested"
    )
    parser.add_argument("--outputs", type=names, metavar="C,D", help="sensors (default: the other channels)")
    parser.add_argument("--label", metavar="COLUMN", help="names each sample's fault, or says healthy")
    parser.add_argument("--model", metavar="MODEL", help="a fitted model (default: fit one)")
    add_repeated(parser, "--valve", _valve, "NAME=COMMAND:POSITION", "a valve's command and position sensor")
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument(
        "--false-alarm-rate",
        type=float,
        metavar="SHARE",
        help="of healthy samples that may raise an alarm (default: 0.0001)",
    )
    rates.add_argument("--false-alarms-per-hour", type=float, metavar="COUNT", help="in place of that share")
    parser.add_argument(
        "--time-step",
        type=float,
        metavar="SECONDS",
        help="over which samples are averaged (default: from the plant's time scale)",
    )
    parser.add_argument(
        "--update", metavar="DIAGNOSER", help="add the data to what this one learned, and keep its settings"
    )
    parser.add_argument("--seed", type=int)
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
    from lumen_id.estimators.internal import Tracker

    task = Tracker(models.load_model(arguments.model), smooth=arguments.smooth, factors=arguments.factors)
    runs = read_data(arguments, skip_bad=True)
    results, unassessed = [], []

    def note(result: Any) -> None:
        name = result.attrs["name"]
        for group in json.loads(result.attrs["inseparable"]):
            log.info(f"{name}: these sensors and commands cannot separate {', '.join(group)}.")
        if reason := json.loads(result.attrs["not_assessed"]):
            log.warning(f"{name}: Not assessed. {reason}")
            unassessed.append(name)
        if arguments.report:
            results.append(result)

    with workers(arguments) as pool:
        failures = write_each(runs, task, arguments.out, mapper=partial(pool.map, compiled=True), note=note)
    if arguments.report:
        reports.health_report(results, arguments.report)
    return exit_status(runs, failures or unassessed)


def _fit_diagnoser(arguments: argparse.Namespace) -> None:
    """Learn healthy behaviour and any labelled faults, and calibrate the alarm."""
    from lumen_id.diagnosis.internal import support_lines

    options = {name: value for name, value in keywords(arguments, *_SETTINGS).items() if value is not None}
    if arguments.update and (kept := [*options, *["valve"] * bool(arguments.valve)]):
        raise LumenError(f"--update keeps the diagnoser's settings. Leave out --{kept[0].replace('_', '-')}.")
    if arguments.update:
        learn = partial(diagnosis.update_diagnoser, diagnosis.load_diagnoser(arguments.update))
    else:
        options |= {"model": models.load_model(arguments.model)} if arguments.model else {}
        learn = partial(diagnosis.fit_diagnoser, valves=dict(arguments.valve), **options)
    with workers(arguments) as pool:
        diagnoser = learn(read_data(arguments), label=arguments.label, workers=pool)
    diagnoser.save(arguments.out)
    for problem in diagnoser.problems if diagnoser.filter_leads else ():
        print(f"Warning: {problem}")
    print(f"Inputs: {', '.join(n for n in diagnoser.inputs if n not in diagnoser.conditions) or 'none'}")
    if diagnoser.conditions:
        print(f"Conditions: {', '.join(diagnoser.conditions)}")
    print(f"Outputs: {', '.join(diagnoser.model.ports.outputs.names)}")
    print(f"Faults: {', '.join(diagnoser.labels[1:])}")
    print("\n".join(support_lines(diagnoser)))
    if counts := [f"{found['count']} of {name}" for name, found in diagnoser.summary["outliers"].items()]:
        print(f"Bad samples left out: {', '.join(counts)}")


def _diagnose(arguments: argparse.Namespace) -> int:
    """Flag and name faults, sample by sample.

    The exit status is 1 if a run could not be read or was not assessed.
    """
    from lumen_id.diagnosis.internal import diagnosing, workers_for

    diagnoser = diagnosis.load_diagnoser(arguments.diagnoser)
    runs = read_data(arguments, skip_bad=True)
    work, results, verdicts, found = diagnosing(diagnoser, flag=arguments.flag), [], [], []

    def note(result: Any) -> None:
        verdicts.append(f"{result.attrs['name']}: {diagnosis.verdict(result)}")
        found.append(diagnosis.status(result))
        if arguments.report:
            results.append(result)

    with workers(arguments, fork=True) as pool:
        mapper = workers_for(pool, sum(runs.lengths)).map
        failures = write_each(runs, work, arguments.out, mapper=mapper, note=note)
    if arguments.report:
        reports.diagnosis_report(diagnoser, results, arguments.report)
    print("\n".join(verdicts))
    return exit_status(runs, failures or "not assessed" in found)
