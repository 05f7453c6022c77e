import click

COMMANDS: list[click.Command] = []


def serve_probe(address: str, supervisor: object) -> None:
    pass
