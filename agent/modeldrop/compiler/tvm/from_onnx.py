"""Import an ONNX model with TVM's front end, once its shapes have been made static."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from modeldrop.compiler.importers import SIZED_BY_DATA
from modeldrop.compiler.tvm.graph import Shape
from modeldrop.compiler.tvm.onnx_folding import fold
from modeldrop.compiler.tvm.onnx_operators import Importer
from modeldrop.compiler.tvm.refusal import refuse, refusing


def read(path: Path, shapes: Mapping[str, Shape]) -> Any:
    """The Relax module. Its parameters and results are in the file's order."""
    # The front end prints whole tensors when it fails, and warns of each name that it tidies.
    with (
        refusing("the ONNX model"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        model = onnx.load_model_from_string(path.read_bytes())
        for tensor in model.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                refuse("a model whose weights are in other files", "save it as one file")
        model = fold(model, shapes)
        for node in model.graph.node:
            if node.op_type in SIZED_BY_DATA:
                refuse(f"the operator {node.op_type}", "the size of its result depends on the data")
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        return Importer({}, "float32").from_onnx(model.graph, opset)
