"""keygen"""

import getpass
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from modeldrop.cli.options import Json
from modeldrop.cli.terminal import emit_json, say
from modeldrop.config import keys
from modeldrop.config.loading import read_secret
from modeldrop.config.model_keys import generate_model_key


def keygen(
    path: Annotated[Path, Argument(help="Where the private key goes; the public one is PATH.pub.")],
    passphrase: Annotated[
        bool, Option("--passphrase", help="Ask for one to lock it with.")
    ] = False,
    passphrase_file: Annotated[
        Path | None, Option(metavar="FILE", help="Lock it with the passphrase in this file.")
    ] = None,
    secret: Annotated[
        bool, Option("--secret", help="Make a model key instead, for encrypted releases.")
    ] = False,
    source: Annotated[
        str | None,
        Option("--from", metavar="URI", help="Only write PATH.pub, of a key in a token or a KMS."),
    ] = None,
    json: Json = False,
) -> None:
    """Make a key pair for signing releases, or a key for encrypting them."""
    if secret and (passphrase or passphrase_file or source):
        raise typer.BadParameter("it takes no passphrase and no --from", param_hint="--secret")
    phrase = read_secret(passphrase_file, "the passphrase") if passphrase_file else None
    if phrase == "":
        raise typer.BadParameter(f"{passphrase_file} is empty", param_hint="--passphrase-file")
    if secret:
        key_id = generate_model_key(path)
        made = {"secret": str(path)}
        text = f"Made model key {key_id}. Give {path} to `push --encrypt` and `run --secret`."
    elif source is not None:
        public = path if path.suffix == ".pub" else Path(f"{path}.pub")
        key = keys.public_half(source, lambda: phrase or _ask_to_unlock(source))
        key_id = keys.write_public_key(public, key)
        made = {"public": str(public)}
        text = f"Read key {key_id}. Give devices {public}."
    else:
        if passphrase and not phrase:
            phrase = typer.prompt("Passphrase", hide_input=True, confirmation_prompt=True)
        key_id = keys.generate_key(path, phrase)
        made = {"private": str(path), "public": f"{path}.pub"}
        text = f"Made key {key_id}. Keep {path} to yourself, and give devices {path}.pub."
    if json:
        emit_json({"key_id": key_id, **made})
    else:
        say(text)


def _ask_to_unlock(source: str) -> str | None:
    prompt = f"Passphrase or PIN of {keys.key_name(source)}: "
    return getpass.getpass(prompt) if sys.stdin.isatty() else None
