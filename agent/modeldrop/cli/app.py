"""Parsing, help and errors. Only the chosen command loads, which keeps the daemon small."""

import importlib
import io
import json
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from modeldrop.cli.commands import COMMANDS, TASKS
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.redaction import HIDDEN, holds_a_private_key, redacted
from modeldrop.protocol.text import printable
from modeldrop.version import __version__

# Typer has Click's exceptions under a private name, or from Click itself, as its version goes.
_UsageError: Any = typer.BadParameter.__bases__[0]
_METAVARS = {"int": "N", "float": "NUMBER", "path": "PATH", "str": "TEXT"}
_SECRET_OPTION = re.compile(r"--?[a-z-]*(pass|secret|token|pin|key)[a-z-]*")


def run(arguments: Sequence[str], on_loaded: Callable[[], object] = lambda: None) -> int:
    """Returns the exit status. `on_loaded` is called between importing a command and running it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in any script
    try:
        if holds_a_private_key(" ".join(arguments)):
            raise ModeldropError(
                Code.BAD_KEY,
                "an argument is the text of a key, which is not shown: write the key to a file, "
                "and give that file's path",
            )
        status = _group(on_loaded).main(list(arguments), "modeldrop", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except _UsageError as error:
        text = io.StringIO()
        error.show(text)
        _print_error(_without_stray_secrets(text.getvalue().rstrip("\n"), arguments))
        return 2
    except typer.Abort:
        _print_error("Aborted.")
        return 1
    except ModeldropError as error:
        code, message = error.code, error.message
    except OSError as error:
        code = "io_error"
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if "--json" in arguments:
        print(json.dumps({"code": code, "error": redacted(message)}))
    _print_error(f"error ({code}): {message}", indent="  ")
    return 1


def report_bug() -> int:
    """Print the exception that is being handled, whose message may quote an argument."""
    _print_error(traceback.format_exc().rstrip("\n"))
    return 1


def _print_error(text: str, indent: str = "") -> None:
    print(f"\n{indent}".join(map(printable, redacted(text).split("\n"))), file=sys.stderr)


def _without_stray_secrets(text: str, arguments: Sequence[str]) -> str:
    """In `--passphrase hunter2`, which takes no value, the second word is an extra argument."""
    if any(_SECRET_OPTION.fullmatch(argument) for argument in arguments):
        return re.sub(r"(?s)(unexpected extra argument\S*) \(.*", rf"\1 {HIDDEN}", text)
    return text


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


class _Command(TyperCommand):
    """Its help names values as manual pages do, where Typer would show their Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (p for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *(_label(p) if p.required else f"[{_label(p)}]" for p in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"argument": [], "option": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = parameter.param_type_name
                term = re.sub(r"<(?:list\[)?(.*?)\]?>", _metavar, record[0])
                sections[kind].append((term if kind == "option" else _label(parameter), record[1]))
        for kind, rows in sections.items():
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


def _label(argument: Any) -> str:
    name: str = argument.metavar or argument.name.upper()
    return name if argument.nargs == 1 else f"{name.removesuffix('...')}..."


def _metavar(type_name: re.Match[str]) -> str:
    """A choice's values stay as they are."""
    return _METAVARS.get(type_name[1].lower().removesuffix(" range"), type_name[1])


def _typer(**options: Any) -> typer.Typer:
    return typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None, **options)


def _group(on_loaded: Callable[[], object]) -> Any:
    """Each command is a stand-in, with only its line of help, until it is chosen."""

    class Group(TyperGroup):
        def resolve_command(self, ctx: Any, args: list[str]) -> Any:
            if args[0] in COMMANDS:
                self.commands[args[0]] = load_command(args[0])
                on_loaded()
            return super().resolve_command(ctx, args)

        def format_commands(self, ctx: Any, formatter: Any) -> None:
            for task, commands in TASKS.items():
                with formatter.section(task):
                    formatter.write_dl([(f"{n:9}", line) for n, (_, line) in commands.items()])

    app = _typer(
        cls=Group,
        no_args_is_help=True,
        epilog="`modeldrop COMMAND --help` shows a command's options.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_modeldrop)
    for name, (_, line) in COMMANDS.items():
        app.command(name, short_help=line)(lambda: None)
    return typer.main.get_command(app)


def load_command(name: str) -> Any:
    module, function = COMMANDS[name][0].split(".")
    app = _typer(add_completion=False)
    command = getattr(importlib.import_module(f"modeldrop.cli.{module}"), function)
    app.command(name, cls=_Command)(command)
    return typer.main.get_command(app)
