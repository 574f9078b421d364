"""keygen"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from modeldrop.cli.options import Json
from modeldrop.cli.terminal import emit_json, say
from modeldrop.config.keys import generate_key
from modeldrop.config.loading import read_secret


def keygen(
    path: Annotated[Path, Argument(help="Where the private key goes; the public one is PATH.pub.")],
    passphrase: Annotated[
        bool, Option("--passphrase", help="Ask for one to lock it with.")
    ] = False,
    passphrase_file: Annotated[
        Path | None, Option(metavar="FILE", help="Lock it with the passphrase in this file.")
    ] = None,
    json: Json = False,
) -> None:
    """Make a key pair for signing releases."""
    secret = read_secret(passphrase_file, "the passphrase") if passphrase_file else None
    if secret == "":
        raise typer.BadParameter(f"{passphrase_file} is empty", param_hint="--passphrase-file")
    if passphrase and not secret:
        secret = typer.prompt("Passphrase", hide_input=True, confirmation_prompt=True)
    key_id = generate_key(path, secret)
    if json:
        emit_json({"key_id": key_id, "private": str(path), "public": f"{path}.pub"})
    else:
        say(f"Made key {key_id}. Keep {path} to yourself, and give devices {path}.pub.")
