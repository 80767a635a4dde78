"""The ``export`` command."""

import argparse
from pathlib import Path

from lumen_id import models
from lumen_id._progress import log
from lumen_id.cli._options import Commands, add_command, keywords


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--to", required=True, choices=("c", "fmu", "onnx", "matlab", "torch", "casadi"))
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="NAME.c, which gets a NAME.h; NAME.fmu; NAME.m; for torch, .pt2 is a torch.export program and "
        ".pt TorchScript",
    )
    parser.add_argument("--float32", action="store_true", help="for ONNX: single precision")
    parser.add_argument(
        "--source-only", action="store_true", help="for an FMU: no binary, so that no compiler is needed"
    )


def _export(arguments: argparse.Namespace) -> None:
    """Write a model as C, an FMU, or a file for ONNX, MATLAB, torch or CasADi."""
    model = models.load_model(arguments.model)
    card = models.export(model, arguments.out, **keywords(arguments, "to", "float32", "source_only"))
    for problem in model.summary.get("problems", ()):
        log.warning("Problem: %s", problem)
    beside = "" if card == Path(arguments.out) else f" Its channels and its sample time are in {card}."
    log.info("Wrote %s.%s", arguments.out, beside)
