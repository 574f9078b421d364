"""A TFLite model as its runtime's own examples run it."""

import importlib
from typing import Any

import numpy as np


class Model:
    """`runtime` is `ai_edge_litert` or `tflite_runtime`. No `threads` means its default."""

    def __init__(self, runtime: str, path: str, threads: int | None = None) -> None:
        api = importlib.import_module(f"{runtime}.interpreter")
        self._interpreter = api.Interpreter(model_path=path, num_threads=threads)
        self._interpreter.allocate_tensors()
        self.input = self._interpreter.get_input_details()[0]
        self.output = self._interpreter.get_output_details()[0]

    def read(self, data: bytes) -> Any:
        return np.frombuffer(data, self.input["dtype"]).reshape(self.input["shape"])

    def infer(self, tensor: Any) -> Any:
        self._interpreter.set_tensor(self.input["index"], tensor)
        self._interpreter.invoke()
        return self._interpreter.get_tensor(self.output["index"])
