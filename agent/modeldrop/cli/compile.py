"""`inspect` and `compile`."""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modeldrop.cli import terminal
from modeldrop.cli.release_options import Shape, shapes
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.protocol.text import printable

if TYPE_CHECKING:
    from modeldrop.compiler.driver import Compiled
    from modeldrop.compiler.report import Report
    from modeldrop.runtimes.base import TensorSpec

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_OR = "an exporter's folder, or hf:ORG/NAME."


class Format(StrEnum):
    TVM = "tvm"
    MNN = "mnn"


def inspect(
    model: Annotated[
        Path, typer.Argument(help=f"A TFLite, ONNX or MNN model, a TVM library, {_OR}")
    ],
    recipe: Annotated[
        bool, typer.Option("--recipe", help="Print the recipe that `push` would derive, to edit.")
    ] = False,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --recipe: the classes' names.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a model is and where it can run. Exits 1 if its own runtime cannot run it."""
    if recipe:
        _show_recipe(model, labels, as_json)
        return
    if labels:
        raise typer.BadParameter("it goes with --recipe", param_hint="--labels")
    from modeldrop.compiler import inspection, sources

    report = inspection.inspect(sources.locate(model).file)
    if as_json:
        terminal.emit_json(report.as_json())
    else:
        _show(report)
    report.check()


def _show_recipe(model: Path, labels: Path | None, as_json: bool) -> None:
    import tomllib

    from modeldrop.fleet.release.build import ReleaseInputs, read_inputs

    with tempfile.TemporaryDirectory(prefix="modeldrop-") as scratch:
        _, draft = read_inputs(ReleaseInputs([model], labels=labels), Path(scratch))
    for note in draft.notes:
        terminal.warn(note)
    if not draft.origins:
        terminal.warn("The export does not say how to read it: give --labels, or write a recipe.")
    if as_json:
        terminal.emit_json(tomllib.loads(draft.to_toml()))
    else:
        typer.echo(draft.to_toml(), nl=False)


def compile_(
    model: Annotated[Path, typer.Argument(help=f"A TFLite or ONNX model, {_OR}")],
    to: Annotated[Format, typer.Option(help="The runtime to compile for.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The variant file to write.")],
    target: Annotated[
        str, typer.Option(help="For TVM: native, a board such as rpi4, or an LLVM CPU name.")
    ] = "native",
    shape: Shape = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For TVM: take the picture's size from it.")
    ] = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Compile it even if that was done before.")
    ] = False,
    show_kernels: Annotated[
        bool, typer.Option("--show-kernels", help="List TVM's kernels and what is fused into each.")
    ] = False,
    show_source: Annotated[
        bool, typer.Option("--show-source", help="Also print each kernel's source.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compile a model into a variant for `push`, and check it against the source."""
    if to is Format.MNN and (show_kernels or show_source):
        raise typer.BadParameter("only TVM generates kernels", param_hint="--to")
    from modeldrop.compiler import inspection, sources
    from modeldrop.compiler.driver import compile_model
    from modeldrop.compiler.shapes import fix, open_inputs

    sizes = shapes(shape)
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as name:
        scratch, original = Path(name), inspection.inspect(sources.locate(model).file)
        if original.external_files:
            original.check()
        source = fix(sources.in_one_file(original, scratch), sizes, scratch)
        if to is Format.TVM and not sizes and open_inputs(source):
            source = _at_recipe_size(model, recipe, scratch)
        if source.path != original.path and output.exists() and output.samefile(original.path):
            raise typer.BadParameter("it would replace the model", param_hint="--output")
        compiled = compile_model(
            source.path,
            to.value,
            output,
            target=target,
            progress=terminal.warn,
            afresh=no_cache,
            with_source=show_source,
        )
    if as_json:
        kernels = [
            {"name": kernel.name, "operators": kernel.operators}
            | ({"source": kernel.source} if show_source else {})
            for kernel in compiled.kernels
        ]
        checks = {"inputs_checked": compiled.inputs_checked, "unchecked": compiled.unchecked}
        effort = {"seconds": compiled.seconds, "cached": compiled.cached}
        terminal.emit_json(compiled.report.as_json() | checks | effort | {"kernels": kernels})
        return
    if show_source:
        for kernel in compiled.kernels:
            terminal.say(f"# {kernel.name}: {', '.join(kernel.operators)}", "bold")
            terminal.say(f"{kernel.source}\n")
    if show_kernels or show_source:
        rows = [(kernel.name, ", ".join(kernel.operators)) for kernel in compiled.kernels]
        terminal.table(("kernel", "operators"), rows)
    _summarise(compiled)


def _at_recipe_size(model: Path, recipe: Path | None, scratch: Path) -> "Report":
    from modeldrop.compiler.shapes import fix
    from modeldrop.fleet.release.build import ReleaseInputs, read_inputs
    from modeldrop.fleet.release.variants import described, recipe_shapes

    (source,), draft = read_inputs(ReleaseInputs([model], recipe=recipe), scratch)
    if sizes := recipe_shapes(source, draft.recipe):
        origin = draft.origins.get("picture.width") or draft.origins.get("picture.height")
        terminal.warn(f"size: {described(sizes)} (from {origin})")
    return fix(source, sizes, scratch)


def _summarise(compiled: "Compiled") -> None:
    report = compiled.report
    target = f" on {report.details['target']}" if "target" in report.details else ""
    size = _size(report.path.stat().st_size)
    cached = ", from the cache" if compiled.cached else ""
    _line(f"Wrote {report.path} ({size}) for {RUNTIMES[report.runtime].title}{target}{cached}.")
    if compiled.unchecked:
        terminal.warn(f"Not checked against the source: {compiled.unchecked}.", "yellow")
    else:
        _line(f"It agrees with the source on {compiled.inputs_checked} made-up inputs.")


def _show(report: "Report") -> None:
    facts = [f"{key.replace('_', ' ')} {value}" for key, value in report.details.items()]
    if report.weight_bytes is not None:
        facts.append(f"weights {_size(report.weight_bytes)}")
    if report.description and report.description.stateful:
        facts.append("stateful")
    _line(", ".join([f"{report.path}: for {RUNTIMES[report.runtime].title}", *facts]), "bold")
    needs = report.needs
    if needs.arch:
        version = f", TVM {needs.runtime_version}" if needs.runtime_version else ""
        _line(f"needs {' '.join([needs.arch, *needs.cpu_features])}{version}")

    if report.description is None:
        _line("The file does not describe its inputs and outputs.")
    for signature in report.description.signatures if report.description else ():
        terminal.say("")
        if signature.name:
            _line(f"signature {signature.name}")
        terminal.table(
            ("", "name", "type", "shape", "quantisation"),
            [_row("input", spec) for spec in signature.inputs]
            + [_row("output", spec) for spec in signature.outputs],
        )
    if report.operators:
        terminal.say("")
        terminal.table(("operator", "count"), report.operators.items())
    terminal.say("")
    terminal.table(("runtime", "takes it"), [_verdict(report, name) for name in report.obstacles])


def _row(role: str, spec: "TensorSpec") -> tuple[object, ...]:
    quantisation = f"scale {spec.scale:g}, zero point {spec.zero_point}" if spec.scale else ""
    return role, spec.name, spec.datatype, list(spec.shape), quantisation


def _verdict(report: "Report", runtime: str) -> tuple[str, str]:
    if causes := report.obstacles[runtime]:
        verdict = f"no: {'; '.join(causes)}"
    elif runtime == report.runtime:
        verdict = "yes"
    else:
        verdict = f"nothing known against it: modeldrop compile --to {runtime}"
    return RUNTIMES[runtime].title, verdict


def _line(text: str, style: str = "") -> None:
    """A name in a file may hold a newline."""
    terminal.say(printable(text), style)


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
