from lumen_id.cli._options import Commands


def register(commands: Commands) -> None:
    pass
