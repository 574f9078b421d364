"""The `modeldrop` command. Only the chosen subcommand loads, which keeps the daemon small."""

import importlib
import io
import json
import sys
from typing import Annotated

import typer

from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.text import printable
from modeldrop.version import __version__

COMMANDS = {
    "keygen": "keygen.keygen",
    "run": "run.run",
    "push": "deploy.push",
    "predict": "predict.predict",
    "eval": "evaluate.eval_",
    "infer": "infer.infer",
    "captures": "captures.captures",
    "status": "status.status",
    "history": "admin.history",
    "events": "admin.events",
    "forget": "admin.forget",
    "dashboard": "dashboard.dashboard",
    "rollout": "rollouts.rollout",
    "promote": "rollouts.promote",
    "rollback": "deploy.rollback",
    "remove": "deploy.remove",
    "withdraw": "deploy.withdraw",
    "prune": "deploy.prune",
    "plan": "fleet_file.plan",
    "apply": "fleet_file.apply",
    "export": "bundles.export",
    "import": "bundles.import_",
    "sign": "bundles.sign",
    "trust": "trust.trust",
    "configure": "configure.configure",
    "logs": "remote.logs",
    "restart": "remote.restart",
    "inspect": "compile.inspect",
    "compile": "compile.compile_",
    "bench": "bench.bench",
    "enroll": "setup.enroll",
    "doctor": "setup.doctor",
    "demo": "demo.demo",
}


def _version(asked: bool) -> None:
    if asked:
        print(f"modeldrop {__version__}")
        raise typer.Exit


def _modeldrop(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Signed model updates and inference jobs over MQTT, for Linux boards."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in any script
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_modeldrop)
    for name in [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS:
        module, function = COMMANDS[name].split(".")
        app.command(name)(getattr(importlib.import_module(f"modeldrop.cli.{module}"), function))
    try:
        app(prog_name="modeldrop")
    except ModeldropError as error:
        _fail(error.code, error.message)
    except OSError as error:
        _fail("io_error", f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(code: str, message: str) -> None:
    if "--json" in sys.argv:
        print(json.dumps({"code": code, "error": message}))
    lines = "\n  ".join(map(printable, message.split("\n")))
    sys.exit(f"error ({printable(code)}): {lines}")
