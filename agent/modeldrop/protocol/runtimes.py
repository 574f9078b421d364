"""The runtimes that a variant may name. Standard library only: workers import this."""

from typing import NamedTuple


class Runtime(NamedTuple):
    title: str
    distributions: tuple[str, ...]
    """Packages that provide it, the preferred one first."""
    install: str
    native_code: bool
    """Whether its model files are machine code, which only some keys may sign."""
    separate_weights: bool = False
    """Whether a variant may bring its weights in a second file, `params`."""
    compiler: tuple[str, str] | None = None
    """If models can be compiled for it: the modules that hold its runtime and its compiler."""


RUNTIMES = {
    "litert": Runtime(
        "LiteRT", ("ai-edge-litert", "tflite-runtime"), "pip install ai-edge-litert", False
    ),
    "tvm": Runtime(
        "TVM",
        ("apache-tvm",),
        "pip install apache-tvm",
        True,
        separate_weights=True,
        compiler=("tvm_ffi", "tvm"),
    ),
    "mnn": Runtime("MNN", ("MNN",), "pip install MNN", False, compiler=("MNN", "_tools")),
    "onnx": Runtime("ONNX Runtime", ("onnxruntime",), "pip install onnxruntime", False),
}
