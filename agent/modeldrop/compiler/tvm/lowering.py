"""From scheduled kernels to machine code for the Relax virtual machine."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cpu_generic import pipeline

from modeldrop import system
from modeldrop.compiler.isolation import report_progress
from modeldrop.compiler.tvm.maths import inline_maths
from modeldrop.compiler.tvm.targets import Target

_PIPELINE = "modeldrop"


def llvm_target(target: Target) -> Any:
    options = {"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu}
    extras = [f"+{name}" for name in target.extras]
    return tvm.target.Target({**options, "mattr": extras} if extras else options)


def lower(module: Any, llvm: Any, tiled: Collection[str], folder: Path) -> tuple[Any, list[str]]:
    """The virtual machine's program, and the names of the object files written to `folder`.

    Each kernel is compiled alone, so the cores share the work and their number changes nothing.
    """
    objects: list[str] = []

    def compile_one(nth: int, pair: tuple[Any, Any]) -> str:
        var, function = pair
        name = f"{nth}.o"
        kernel = _lower_kernel(tvm.IRModule({var: function}), var.name_hint in tiled)
        tvm.get_global_func("target.build.llvm")(kernel, llvm).write_to_file(str(folder / name))
        return name

    def compile_all(kernels: Any) -> Any:
        pairs = sorted(kernels.functions_items(), key=lambda pair: str(pair[0].name_hint))
        # TVM's passes and LLVM run without Python's lock.
        with ThreadPoolExecutor(len(system.allowed_cpus())) as threads:
            for name in threads.map(compile_one, range(len(pairs)), pairs):
                objects.append(name)
                report_progress(f"{len(objects)} of {len(pairs)} kernels built")
        return tvm.IRModule(attrs=kernels.attrs)

    _, *finishing = tirx.get_tir_pipeline("s_tir")
    tirx.register_tir_pipeline(_PIPELINE, lambda: (compile_all, *finishing))
    passes = pipeline.dataflow_lower_passes(llvm) + pipeline.finalize_passes(llvm)
    executable = relax.build(
        module, llvm, relax_pipeline=tvm.transform.Sequential(passes), tir_pipeline=_PIPELINE
    )
    return executable, objects


def _lower_kernel(kernel: Any, is_tiled: bool) -> Any:
    """A tiled kernel skips most of TVM's loop passes.

    It is written in its final form, and those passes would move its sums to the heap.
    """
    usual, finishing, _ = tirx.get_tir_pipeline("s_tir")
    short = tvm.transform.Sequential(
        [
            s_tir.transform.ConvertBlocksToOpaque(),
            s_tir.transform.LowerOpaqueBlock(),
            tirx.transform.FlattenBuffer(),
            # Flattening hides that indexes are contiguous, and they would be stored lane by lane.
            tirx.transform.StmtSimplify(),
            tirx.transform.MakePackedAPI(),
        ]
    )
    # The virtual machine checks the model's inputs, and every other size follows from theirs.
    kernel = tirx.transform.SkipAssert()((short if is_tiled else usual)(kernel))
    for var, function in kernel.functions_items():
        function = inline_maths(function)
        kernel[var] = function.with_body(tvm_ffi.structural_map(function.body, (tirx.Bind, _hide)))
    return finishing()(kernel)


def _hide(bind: Any) -> Any:
    """Pass a computed value through the stack, which LLVM undoes.

    TVM expands each named value into all that use it, to learn about indexes. For a chain such as
    exp's that takes time exponential in its length.
    """
    dtype = str(getattr(bind.var.ty, "dtype", ""))
    if not (dtype.startswith("float") or "x" in dtype) or isinstance(bind.value, tvm.ir.TensorLoad):
        return bind
    slot = tirx.decl_buffer((1,), dtype, "slot", scope="local", layout=None)
    return tirx.SeqStmt(
        [
            tirx.AllocBuffer(slot, {"disable_lower_builtin": tirx.const(1, "int32")}),
            tirx.BufferStore(slot, bind.value, [0]),
            tirx.Bind(bind.var, tirx.BufferLoad(slot, [0])),
        ]
    )
