"""The models and jobs that are measured.

They are made in a child process. Were numpy or LiteRT loaded here, this process would take a share
of their pages, and the daemon's PSS would look smaller than it is.
"""

import array
import io
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

SMALLEST, LARGEST = "kws_int8", "mobilenet_v2_1.0_224_quant"
SPEED_SET = (SMALLEST, "vww_int8", "vww_f32", "resnet8_f32", "resnet_large_f32", LARGEST)
_DATATYPES = {"int8": "INT8", "uint8": "UINT8", "float32": "FP32"}


@dataclass(frozen=True)
class Specimen:
    """A model with one input and one output, a random input, and LiteRT's output for it."""

    path: Path
    tensor: dict[str, Any]
    input: bytes
    output: bytes

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def _unnamed(self) -> dict[str, Any]:
        """A signature may call the input otherwise than its tensor, and there is only one."""
        return {key: value for key, value in self.tensor.items() if key != "name"}

    def binary_job(self) -> bytes:
        tensor = self._unnamed | {"parameters": {"binary_data_size": len(self.input)}}
        request = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
        return json.dumps(request).encode() + self.input

    def json_job(self) -> bytes:
        code = {"INT8": "b", "UINT8": "B", "FP32": "f"}[self.tensor["datatype"]]
        data = array.array(code, self.input).tolist()
        return json.dumps({"inputs": [self._unnamed | {"data": data}]}).encode()


def apart(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _hush) as child:
        return child.submit(function, *arguments, **options).result()


def _hush() -> None:
    """LiteRT announces its delegate on stderr."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def examine(path: Path) -> Specimen:
    import numpy as np

    from benchmarks.rivals.interpreter import Model

    model = Model("ai_edge_litert", str(path))
    shape, dtype = model.input["shape"].tolist(), np.dtype(model.input["dtype"])
    values = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    tensor = {"name": model.input["name"], "shape": shape, "datatype": _DATATYPES[dtype.name]}
    return Specimen(path, tensor, values.tobytes(), model.infer(values).tobytes())


def retrain(source: Path, copies: list[Path], least_bytes: int = 0) -> None:
    """Copies with the lowest bit of some weights flipped all over, so that none shares a blob."""
    import numpy as np
    from ai_edge_litert import schema_py_generated as schema

    for seed, copy in enumerate(copies):
        data, chance = bytearray(source.read_bytes()), np.random.default_rng(seed)
        model = schema.Model.GetRootAs(data)
        for buffer in map(model.Buffers, range(model.BuffersLength())):
            if buffer.DataLength() >= 4096:
                weights = buffer.DataAsNumpy()[::128]
                weights ^= chance.integers(2, size=len(weights), dtype=np.uint8)
        copy.write_bytes(data + chance.bytes(max(0, least_bytes - len(data))))


def write_abs_model(path: Path, shape: tuple[int, ...]) -> None:
    """An FP32 tensor to its absolute value: a job's cost is then all in carrying it."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    code = schema.BuiltinOperator.ABS
    graph = schema.SubGraphT(
        tensors=[schema.TensorT(name=name, shape=list(shape)) for name in "xy"],
        operators=[schema.OperatorT(inputs=[0], outputs=[1])],
        inputs=[0],
        outputs=[1],
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def camera_frame(photo: Path) -> bytes:
    """A 1080p JPEG. Noise stands in for the detail that an enlarged photo lacks."""
    import numpy as np
    from PIL import Image, ImageOps

    pixels = np.asarray(ImageOps.fit(Image.open(photo).convert("RGB"), (1920, 1080)))
    noisy = pixels + np.random.default_rng(0).normal(0, 3, (1080, 1920, 1))
    file = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()
