import json

import pytest
import typer
from typer.testing import CliRunner

from modeldrop.cli import compile as compiling
from rigs import models


@pytest.fixture
def run():
    app = typer.Typer()
    app.command("inspect")(compiling.inspect)
    app.command("compile")(compiling.compile_)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_inspect_shows_tensors_operators_and_runtimes(run, tmp_path):
    shown = rows(run("inspect", models.identity(tmp_path / "m", [1, 4], "int8", (0.5, -3))).stdout)
    assert "input x INT8 [1, 4] scale 0.5, zero point -3" in shown
    assert "RESHAPE 1" in shown
    assert "LiteRT yes" in shown
    assert "MNN no: tensor x is INT8; tensor y is INT8" in shown


def test_inspect_reports_a_model_that_cannot_run_and_then_fails(run, tmp_path):
    model, name = models.Model(), "[bold]\x1b[2J\nLiteRT yes"
    graph = model.graph()
    graph.op(name, [graph.input(name, [1])], [graph.output("y", [1])])
    path = model.save(tmp_path / "m")

    result = run("inspect", path, "--json")
    assert json.loads(result.stdout)["operators"] == {name: 1}
    assert result.exception.code == "bad_model"

    shown = run("inspect", path).stdout
    assert r"[bold]\x1b[2J\nLiteRT yes 1" in rows(shown)
    assert "\x1b" not in shown


def test_compile_shows_the_kernels_and_their_source(run, tmp_path):
    model, out = models.affine(tmp_path / "m", 2, 1), tmp_path / "m.tvm"
    shown = run("compile", model, "--to", "tvm", "-o", out, "--show-source").stdout
    assert "prim_func" in shown
    assert rows(shown)[-4] == "kernel operators"
    assert rows(shown)[-3].endswith("multiply, add")
    assert rows(shown)[-1] == "It agrees with the source on 12 made-up inputs."
    assert "needs " in run("inspect", out).stdout


def test_compile_reports_as_json(run, tmp_path):
    model, out = models.affine(tmp_path / "m", 2, 1), tmp_path / "m.mnn"
    report = json.loads(run("compile", model, "--to", "mnn", "-o", out, "--json").stdout)
    assert (report["file"], report["runtime"], report["inputs_checked"]) == (str(out), "mnn", 12)


def test_kernels_of_mnn_are_a_usage_error(run, tmp_path):
    result = run("compile", tmp_path / "m", "--to", "mnn", "-o", tmp_path / "o", "--show-kernels")
    assert result.exit_code == 2
    assert "only TVM generates kernels" in result.output
