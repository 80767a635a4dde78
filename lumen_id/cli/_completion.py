"""The `completion` command."""

import argparse

from lumen_id.cli._options import Commands, add_command


def register(commands: Commands, program: argparse.ArgumentParser) -> None:
    parser = add_command(commands, "completion", _completion)
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    parser.set_defaults(program=program, commands=commands)


def _completion(arguments: argparse.Namespace) -> None:
    """Print a script that lets a shell complete commands, options and files.

    For bash, add this line to ~/.bashrc: eval "$(lumen-id completion bash)"
    """
    import shtab

    for parser in arguments.commands.choices.values():
        for action in parser._actions:
            if action.nargs != 0 and action.choices is None and action.type is None:
                action.complete = shtab.FILE
    print(shtab.complete(arguments.program, arguments.shell))
