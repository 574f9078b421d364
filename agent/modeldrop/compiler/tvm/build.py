"""From a TFLite or ONNX file to one shared object that holds code, weights and description."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from modeldrop.compiler.isolation import report_progress
from modeldrop.compiler.tvm import from_tflite, prospects, routines
from modeldrop.compiler.tvm.batches import items_are_independent, static_shape
from modeldrop.compiler.tvm.blame import blaming
from modeldrop.compiler.tvm.fusion import fuse_windows
from modeldrop.compiler.tvm.generic import called, fuse_rest
from modeldrop.compiler.tvm.graph import dtype_of, shape_of
from modeldrop.compiler.tvm.lowering import llvm_target, lower
from modeldrop.compiler.tvm.quantised import expose_padding
from modeldrop.compiler.tvm.refusal import refuse, refusing
from modeldrop.compiler.tvm.simplify import simplify
from modeldrop.compiler.tvm.targets import Target
from modeldrop.compiler.tvm.weights import Weights
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Description, Signature, Source, TensorSpec, datatype_of
from modeldrop.runtimes.tvm_library import MANIFEST_SYMBOL, Header, encode_manifest

_MANIFEST_ASSEMBLY = f"""
    .section .rodata
    .globl {MANIFEST_SYMBOL}
    .type {MANIFEST_SYMBOL}, %object
{MANIFEST_SYMBOL}:
    .incbin "manifest.json"
    .size {MANIFEST_SYMBOL}, . - {MANIFEST_SYMBOL}
    .section .note.GNU-stack, "", %progbits
"""


@dataclass(frozen=True)
class Kernel:
    name: str
    operators: tuple[str, ...]
    function: Any

    @property
    def source(self) -> str:
        """The scheduled function, as TVMScript."""
        return str(self.function.script())


def build(model: Path, target: Target, out: Path, *, only_to_win: bool = False) -> list[Kernel]:
    """Write the library to `out`, and return its kernels in the order of their first use.

    Raises Rejected(COMPILE_FAILED), with the operator at fault, and with `only_to_win` also for a
    library that no device would choose.
    """
    linker = target.linker()
    report_progress("importing the model")
    module, signature, keeps_batch = _import(model)
    if only_to_win and not keeps_batch:
        refuse("a library that could race", "the batch's items depend on each other: give --shape")
    llvm, weights = llvm_target(target), Weights()
    with blaming(module):
        module["main"] = module["main"].without_attr("params")
        module = simplify(expose_padding(module))
        compiled = _as_compiled(signature, module["main"])
        # Devices let a variant race only if it describes itself as its source does.
        signature = signature if keeps_batch else compiled
        report_progress("writing the kernels")
        work = prospects.multiply_adds(module)
        module, tiled = fuse_windows(module, target, weights)
        if only_to_win:
            prospects.require_tiles(work, prospects.multiply_adds(module))
        with llvm:
            module, others = fuse_rest(module, target, tiled)
        operators = tiled | others
        kernels = [
            Kernel(name, operators[name], module[name])
            for name in dict.fromkeys([*called(module["main"]), *others])
        ]
    version = ".".join(tvm.__version__.split(".")[:2])
    header = Header(target.arch, target.features, version, target.name, Description((signature,)))
    with tempfile.TemporaryDirectory() as name:
        with refusing("the model"):
            executable, objects = lower(module, llvm, tiled, Path(name))
        objects += routines.sources(operators)
        shutil.copyfile(_link(executable, objects, header, weights, linker, Path(name)), out)
    return kernels


def _import(model: Path) -> tuple[Any, Signature, bool]:
    """With the source's signature, and whether one item at a time can serve all that it takes."""
    with refusing(model.name):
        with model.open("rb") as file:
            runtime = "litert" if file.read(8)[4:] == b"TFL3" else "onnx"
        source = base.load(Source(runtime, {"model": str(model)}), 1)
    signature, *others = signatures = source.describe().signatures
    if others:
        refuse("a model with several signatures", ", ".join(each.name for each in signatures))
    shapes = {spec.name: static_shape(spec) for spec in signature.inputs}
    is_static = all(spec.shape == shapes[spec.name] for spec in signature.inputs)
    keeps_batch = is_static or items_are_independent(source, signature)
    del source
    if runtime == "litert":
        return from_tflite.read(model, shapes, signature), signature, keeps_batch
    try:
        from modeldrop.compiler.tvm import from_onnx
    except ImportError as error:
        raise Unavailable(
            Code.RUNTIME_MISSING, f"reading ONNX needs the onnx package ({error}): pip install onnx"
        ) from error
    return from_onnx.read(model, shapes), signature, keeps_batch


def _as_compiled(signature: Signature, main: Any) -> Signature:
    """The source's tensors, with the sizes that compiling has fixed."""
    types = main.ret_ty.fields if isinstance(main.ret_ty, relax.TupleType) else [main.ret_ty]
    results = [relax.Var("result", each) for each in types]

    def fixed(spec: TensorSpec, value: Any) -> TensorSpec:
        shape = shape_of(value)
        if shape is None:
            refuse(f"the tensor {spec.name}", "its size is not known until the model runs")
        fits = len(shape) == len(spec.shape) and all(
            stated in (-1, size) for stated, size in zip(spec.shape, shape, strict=True)
        )
        # A file may leave an output's shape out altogether.
        if (spec.shape and not fits) or datatype_of(np.dtype(dtype_of(value))) != spec.datatype:
            refuse(
                f"the tensor {spec.name}",
                f"it is {spec.datatype} {list(spec.shape)}, "
                f"and TVM makes it {dtype_of(value)} {list(shape)}",
            )
        return replace(spec, shape=shape)

    return Signature(
        signature.name,
        tuple(fixed(*pair) for pair in zip(signature.inputs, main.params, strict=True)),
        tuple(fixed(*pair) for pair in zip(signature.outputs, results, strict=True)),
    )


def _link(
    executable: Any, kernels: list[str], header: Header, weights: Weights, linker: str, folder: Path
) -> Path:
    (folder / "manifest.json").write_bytes(encode_manifest(header))
    (folder / "manifest.s").write_text(_MANIFEST_ASSEMBLY)
    ours = [*kernels, "manifest.s", weights.write(folder)]

    def run_linker(library: str, objects: list[str], options: Sequence[str] = ()) -> None:
        # A model that needs no kernel comes as C, with options.
        command = [linker, "-shared", "-fPIC", "-O2", "-ffp-contract=off", "-Wl,-S", *options]
        command += ["-o", library, *objects, *ours, "-lm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Rejected(Code.COMPILE_FAILED, f"{linker} failed: {done.stderr.strip()[-400:]}")

    executable.export_library(str(folder / "model.so"), fcompile=run_linker)
    return folder / "model.so"
