"""The two converters. Each writes `out`, and belongs in a child process."""

import importlib
from pathlib import Path
from typing import NamedTuple

from modeldrop.compiler import isolation
from modeldrop.compiler.report import Report
from modeldrop.compiler.tvm.targets import Target
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes import base
from modeldrop.runtimes.mnn_net import Interface

_NO_CAUSE = ("[ERROR] Convert error", "Converted ")


class Kernel(NamedTuple):
    """As `tvm.build` gives it, in a form that the parent can read without importing TVM."""

    name: str
    operators: tuple[str, ...]
    source: str
    """Empty unless it was asked for."""


def to_tvm(
    model: Path, target: Target, out: Path, with_source: bool, only_to_win: bool
) -> list[Kernel]:
    from modeldrop.compiler.tvm.build import build

    kernels = build(model, target, out, only_to_win=only_to_win)
    return [Kernel(k.name, tuple(k.operators), k.source if with_source else "") for k in kernels]


def to_mnn(model: Path, report: Report, out: Path) -> list[Kernel]:
    # The native converter. Its wrapper, MNN.tools, runs pip and contacts a log server.
    importlib.import_module("_tools").mnnconvert(
        [
            "mnnconvert",
            *("--framework", "TFLITE" if report.runtime == "litert" else "ONNX"),
            *("--modelFile", str(model)),
            *("--MNNModel", str(out)),
            *("--bizCode", _interface(model, report).encode()),
            "--keepInputFormat=1",
            # Otherwise LSTM and GRU become subgraphs, which a session cannot run.
            "--useOriginRNNImpl",
        ]
    )
    # The converter reports success even when it wrote no file.
    if not out.exists():
        lines = isolation.output_lines(Path(isolation.LOG))
        cause = " ".join([line for line in lines if not line.startswith(_NO_CAUSE)][-2:])
        raise Rejected(Code.COMPILE_FAILED, f"MNN's converter wrote no model: {cause}")
    return []


def _interface(model: Path, report: Report) -> Interface:
    """MNN forgets signatures, open sizes and most types, so the variant carries the source's."""
    try:
        # Some outputs have no shape until their runtime has prepared them.
        source = base.load(base.Source(report.runtime, {"model": str(model)}), 1)
        signature = source.describe().signatures[0]
    except Unavailable:
        assert report.description
        signature = report.description.signatures[0]
    if report.runtime == "litert":
        from modeldrop.compiler.formats.litert import tensor_names

        return Interface(signature, *tensor_names(model.read_bytes()))
    return Interface(
        signature,
        {spec.name: spec.name for spec in signature.inputs},
        {spec.name: spec.name for spec in signature.outputs},
    )
