"""Has ONNX Runtime reduce a model to what depends on its inputs, before TVM imports it."""

import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from modeldrop.compiler.formats.onnx import set_input_shapes
from modeldrop.compiler.importers import INLINED_FOR_TVM
from modeldrop.compiler.tvm.graph import Shape


def fold(model: Any, shapes: Mapping[str, Shape]) -> Any:
    """Shape arithmetic, constants and branches on them are gone. Quantised weights stay so."""
    set_input_shapes(model, shapes)
    # Old exporters list the weights among the inputs, which would let a job replace them.
    inputs = [value for value in model.graph.input if value.name in shapes]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    model = _optimise(model)
    used = {(node.domain, node.op_type) for node in model.graph.node}
    if defined := sorted(used & {("", name) for name in INLINED_FOR_TVM}):
        typed = onnx.shape_inference.infer_shapes(model)
        typed.graph.value_info.extend(
            onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in typed.graph.initializer
        )
        inline = onnx.inliner.inline_selected_functions
        model = _optimise(inline(typed, defined, inline_schema_functions=True))
    # ONNX Runtime too replaces some operators by their definitions, but after it has folded.
    return _optimise(model) if any(node.op_type == "Shape" for node in model.graph.node) else model


def _optimise(model: Any) -> Any:
    # Loading the source has imported it, with its telemetry off.
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    # Higher levels bring in operators that only ONNX Runtime has.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load_model(options.optimized_model_filepath, load_external_data=False)
