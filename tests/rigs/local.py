"""`predict` and `eval`, run in this process to save its start."""

import json
from pathlib import Path

import typer
from typer.testing import CliRunner

from modeldrop.cli.evaluate import eval_
from modeldrop.cli.predict import predict

RECIPES = Path(__file__).parents[2] / "configs/recipes"


def run(*arguments, expect=0):
    app = typer.Typer()
    app.command("predict")(predict)
    app.command("eval")(eval_)
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def results(*arguments, expect=0):
    lines = run(*arguments, "--json", expect=expect).stdout.splitlines()
    return [json.loads(line) for line in lines]
