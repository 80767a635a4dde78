"""The ``train-policy`` command."""

import argparse
import math
from pathlib import Path
from typing import Any

from lumen_id import control, diagnosis, models
from lumen_id._errors import LumenError
from lumen_id._files import check_writable, kind_of
from lumen_id.cli._options import (
    Commands,
    add_command,
    add_effort,
    add_repeated,
    add_workers,
    keywords,
    print_table,
)
from lumen_id.cli._reading import add_data, read_data


def register(commands: Commands) -> None:
    parser = add_command(commands, "train-policy", _train_policy)
    add_data(parser)
    parser.add_argument("--task", metavar="FILE.toml", help="as for `design`")
    parser.add_argument("--algorithm", choices=("ppo", "sac", "td3"), default="ppo")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 500,000 for ppo, otherwise 300,000")
    parser.add_argument(
        "--envelope", choices=("public", "full"), help="of the built-in engine (default: full)"
    )
    for option, text in (
        ("--track", "another plant's output, and the range of its set points"),
        ("--limit", "bounds on an output; either may be left out"),
        ("--command", "a command's bounds (default: those of the model's training data)"),
    ):
        add_repeated(parser, option, span, "NAME=LOW:HIGH", text)
    parser.add_argument(
        "--starts",
        metavar="DATA",
        help="logs, such as start-ups: episodes begin where these began, not at rest",
    )
    parser.add_argument("--action", choices=("rate", "absolute", "correction"), default="rate")
    parser.add_argument(
        "--bound",
        type=float,
        default=0.2,
        metavar="SHARE",
        help="largest move or correction, of a command's range",
    )
    parser.add_argument(
        "--stack", type=int, default=1, metavar="N", help="samples that the policy sees at once"
    )
    parser.add_argument("--discount", type=float, default=0.95)
    parser.add_argument("--no-context", action="store_true", help="show it no estimates, only the sensors")
    parser.add_argument(
        "--no-curriculum", action="store_true", help="train at full difficulty from the start"
    )
    add_effort(parser)
    add_workers(parser, cluster=False)
    parser.add_argument("--device", default="cpu", help="where the networks train, such as cuda")
    parser.add_argument("--out", required=True, metavar="FILE")


def span(text: str) -> tuple[str, tuple[float, float]]:
    """``NAME=LOW:HIGH``."""
    name, bounds = text.rsplit("=", 1)
    low, high = bounds.split(":")
    return name.strip(), (float(low or -math.inf), float(high or math.inf))


def _train_policy(arguments: argparse.Namespace) -> None:
    """Train a policy inside a surrogate, with stable-baselines3.

    DATA is logs, with --task. Or it is a model, or a diagnoser to learn with its fault flags.
    """
    from lumen_id.control.internal import as_surrogate

    check_writable(arguments.out)
    (first, *others), task = arguments.data, arguments.task
    stored = not others and kind_of(first) in ("model", "diagnoser")
    if task and (arguments.track or arguments.limit or arguments.command or arguments.envelope):
        raise LumenError(
            "The task's file says what to control. Leave out --track, --limit, --command and --envelope."
        )
    if not task and (others or Path(first).is_dir() or kind_of(first) == "runs"):
        raise LumenError("To train from logs, say what to control with --task FILE.toml.")
    source: Any = as_surrogate(first) if stored or not task else read_data(arguments)
    task = task or _task(arguments, source.model if isinstance(source, diagnosis.Diagnoser) else source)
    design = control.PolicyDesign(
        context=not arguments.no_context, **keywords(arguments, "action", "bound", "stack")
    )
    options = keywords(
        arguments, "starts", "algorithm", "steps", "discount", "seed", "device", "effort", "workers"
    )
    policy = control.train_policy(
        source, task, design=design, curriculum=not arguments.no_curriculum, **options
    )
    policy.save(arguments.out)
    print(policy)
    print_table(("output", "mean error in the surrogate (%)"), list(policy.summary["errors"].items()))


def _task(arguments: argparse.Namespace, model: "models.Model") -> "control.Task":
    from lumen_id.engine import engine_task, start_up_task

    if arguments.track and not arguments.envelope:
        return control.model_task(
            model, dict(arguments.track), limits=dict(arguments.limit), commands=dict(arguments.command)
        )
    names = model.ports.commands.names
    own_task = not (arguments.track or arguments.limit or arguments.command)
    if own_task and not arguments.envelope and names == start_up_task().command_names:
        if arguments.starts is None:
            raise LumenError("A start-up does not begin at rest. Give logs of start-ups with --starts.")
        return start_up_task()
    if own_task and len(names) in (2, 4, 5, 6):
        task = engine_task(envelope=arguments.envelope or "full", valves=len(names))
        if task.command_names == names:
            return task
    raise LumenError(
        "Say what to control with --track OUTPUT=LOW:HIGH, and leave out --envelope. Only a model of a "
        "built-in engine's valves has a task of its own, which takes no --track, --limit or --command."
    )
