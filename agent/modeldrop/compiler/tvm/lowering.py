"""From scheduled kernels to machine code for the Relax virtual machine."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cpu_generic import pipeline

from modeldrop.compiler.tvm.maths import inline_maths
from modeldrop.compiler.tvm.targets import Target

_PIPELINE = "modeldrop"


def llvm_target(target: Target) -> Any:
    return tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu})


def lower(module: Any, llvm: Any, tiled: Collection[str]) -> Any:
    """The `tiled` kernels skip most of TVM's loop passes.

    They are written in their final form, and those passes would move their sums to the heap.
    """
    usual, *finishing = tirx.get_tir_pipeline("s_tir")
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

    def lower_kernels(kernels: Any) -> Any:
        lowered = tvm.IRModule(attrs=kernels.attrs)
        for passes, wanted in ((short, True), (usual, False)):
            chosen = {
                v: f for v, f in kernels.functions_items() if (v.name_hint in tiled) == wanted
            }
            lowered.update(passes(tvm.IRModule(chosen, attrs=kernels.attrs)))
        for var, function in lowered.functions_items():
            lowered[var] = inline_maths(function)
        return lowered

    tirx.register_tir_pipeline(_PIPELINE, lambda: (lower_kernels, *finishing))
    passes = pipeline.dataflow_lower_passes(llvm) + pipeline.finalize_passes(llvm)
    return relax.build(
        module, llvm, relax_pipeline=tvm.transform.Sequential(passes), tir_pipeline=_PIPELINE
    )
