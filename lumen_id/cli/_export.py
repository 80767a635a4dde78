"""The ``export`` command."""

import argparse

from lumen_id import models
from lumen_id._progress import log
from lumen_id.cli._options import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--to", required=True, choices=("torch", "casadi"))
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="for torch, .pt2 is a torch.export program and .pt TorchScript",
    )


def _export(arguments: argparse.Namespace) -> None:
    """Write a model as a file that torch or CasADi loads without lumen_id."""
    card = models.export(models.load_model(arguments.model), arguments.out, to=arguments.to)
    log.info("Wrote %s. Its channels and its state at rest are in %s.", arguments.out, card)
