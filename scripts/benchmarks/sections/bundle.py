"""The peak memory of each command that a 200 MB release passes on its way through a bundle."""

import contextlib
import time
from pathlib import Path

import psutil

from benchmarks.report import Goal
from benchmarks.rig import MODELDROP, Rig
from benchmarks.specimens import apart

_SHAPE = (1000, 50_000)
"""Of one dense layer's FP32 weights."""
_MODEL_BYTES = 4 * _SHAPE[0] * _SHAPE[1]


def run(rig: Rig) -> None:
    secret = rig.folder / "model.secret"
    rig.finish(rig.start("keygen", [*MODELDROP, "keygen", secret, "--secret"]))
    tflite, onnx = rig.folder / "dense.tflite", rig.folder / "dense.onnx"
    apart(_write_tflite, tflite)
    apart(_write_onnx, onnx)
    _measure(rig, "TFLite", [tflite])
    _measure(rig, "TFLite, encrypted", [tflite, "--encrypt", secret])
    _measure(rig, "ONNX", [onnx])


def _measure(rig: Rig, title: str, model: list[object]) -> None:
    rig.report.heading(f"Bundle, {_MODEL_BYTES // 10**6} MB of weights, {title}")
    name, bundle, config = rig.name("m"), rig.folder / "release.tar", rig.folder / "site.toml"
    config.write_text(f'prefix = "{name}"')
    broker = ["--broker", rig.url, "--config", config]
    commands: dict[str, list[object]] = {
        "push --out": ["push", *model, "--name", name, "--all", "--out", bundle, *broker],
        "sign": ["sign", bundle, "--key", rig.key, "--yes"],
        "import": ["import", bundle, "--no-wait", *broker],
        "export": ["export", "-o", bundle, *broker],
    }
    for command, arguments in commands.items():
        own, *children = _peaks_mib(rig, arguments)
        rig.report.figure(f"{command}, peak RSS", [own], "MiB", Goal("under", 100))
        if children:
            rig.report.figure(
                "  the worker that runs the model on its samples", [max(children)], "MiB"
            )
        if bundle.stat().st_size < _MODEL_BYTES:
            raise SystemExit(f"after {command}, the bundle lacks the weights")


def _peaks_mib(rig: Rig, arguments: list[object]) -> list[float]:
    """The command's, and then each child's. The kernel keeps the peak, so polling misses little."""
    command = rig.start("bundle", [*MODELDROP, *arguments])
    parent, peaks = psutil.Process(command.pid), {command.pid: 0.0}
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
            for process in (parent, *parent.children(recursive=True)):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.01)
    rig.finish(command)
    return list(peaks.values())


def _weights() -> bytes:
    import numpy as np

    return np.random.default_rng(0).random(_SHAPE, np.float32).tobytes()


def _write_tflite(path: Path) -> None:
    import flatbuffers
    import numpy as np
    from ai_edge_litert import schema_py_generated as schema

    code, (rows, columns) = schema.BuiltinOperator.FULLY_CONNECTED, _SHAPE
    tensors = [
        schema.TensorT(name="x", shape=[1, columns]),
        schema.TensorT(name="w", shape=[rows, columns], buffer=1),
        schema.TensorT(name="y", shape=[1, rows]),
    ]
    operators = [schema.OperatorT(inputs=[0, 1, -1], outputs=[2])]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[schema.SubGraphT(tensors=tensors, operators=operators, inputs=[0], outputs=[2])],
        buffers=[schema.BufferT(), schema.BufferT(data=np.frombuffer(_weights(), np.uint8))],
    )
    builder = flatbuffers.Builder(_MODEL_BYTES + 4096)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def _write_onnx(path: Path) -> None:
    from onnx import TensorProto, helper

    real, (rows, columns) = TensorProto.FLOAT, _SHAPE
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)],
        "dense",
        [helper.make_tensor_value_info("x", real, [1, columns])],
        [helper.make_tensor_value_info("y", real, [1, rows])],
        [helper.make_tensor("w", real, _SHAPE, _weights(), raw=True)],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
