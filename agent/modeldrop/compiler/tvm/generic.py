"""Fuse and schedule whatever is not a window, from TVM's own definition of each operator."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from modeldrop.compiler.tvm.graph import Node
from modeldrop.compiler.tvm.targets import Target

_PARALLEL_ELEMENTS = 32 * 1024
_ENOUGH_TASKS = 16


def fuse_rest(
    module: Any, target: Target, tiled: Collection[str]
) -> tuple[Any, dict[str, tuple[str, ...]]]:
    """The new module, and the operators in each kernel that it gained."""
    module = tvm.transform.Sequential(
        [
            relax.backend.DispatchSortScan(),
            relax.transform.LegalizeOps(),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FoldConstant(),
            relax.transform.FuseOps(),
        ]
    )(module)
    groups = {
        var.name_hint: tuple(_operator(name) for name in called(function))
        for var, function in module.functions_items()
        if isinstance(function, relax.Function)
    }
    module = relax.transform.FuseTIR()(module)
    # A reshape on its own becomes a view.
    module = relax.transform.DeadCodeElimination()(relax.transform.RewriteDataflowReshape()(module))
    operators = {}
    for var, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and var.name_hint not in tiled:
            operators[var.name_hint] = groups.get(var.name_hint) or (_operator(var.name_hint),)
            module[var] = _schedule(function, target)
    return module, operators


def called(function: Any) -> list[str]:
    """The kernels that a Relax function calls, in order."""
    nodes = [Node(b.var, b.value) for block in function.body.blocks for b in block.bindings]
    return [node.args[0].name_hint for node in nodes if node.op == "call_tir"]


def _operator(kernel: str) -> str:
    """TVM names a kernel after its operator, and numbers the repeats."""
    return kernel.removeprefix("tir_").rstrip("0123456789")


def _schedule(function: Any, target: Target) -> Any:
    if isinstance(function.body, s_tir.SBlockRealize) and function.body.block.name_hint == "root":
        # On a few nests TVM's primitives fail their own checks. Unscheduled code is correct.
        with contextlib.suppress(tvm.error.InternalError):
            return _apply_rules(function, target)
    return function


def _apply_rules(function: Any, target: Target) -> Any:
    schedule = s_tir.Schedule(function)
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        # What a reduction reads is read many times, so it is computed once, beforehand.
        if not any(_reduces(schedule, reader) for reader in schedule.get_consumers(block)):
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        with contextlib.suppress(s_tir.ScheduleError):
            _reduce_by_lanes(schedule, block, target.lanes)
    for block in schedule.get_child_blocks(root):
        # Each step keeps the meaning, so a nest that refuses one stays right as it then is.
        with contextlib.suppress(s_tir.ScheduleError):
            _schedule_nest(schedule, block, target.lanes)
    return schedule.mod["main"]


def _reduces(schedule: Any, block: Any) -> bool:
    return any(var.iter_type != tirx.IterVar.DataPar for var in schedule.get(block).iter_vars)


def _reduce_by_lanes(schedule: Any, block: Any, lanes: int) -> None:
    """Along the last axis, as in softmax, keep a result for each lane and join them afterwards."""
    loops, body = schedule.get_loops(block), schedule.get(block)
    if not loops or not body.iter_vars or body.iter_vars[-1].iter_type != tirx.IterVar.CommReduce:
        return
    extent = schedule.get(loops[-1]).extent
    if not isinstance(extent, tirx.IntImm) or not _runs_along_memory(body, body.iter_vars[-1].var):
        return
    widths = [n for n in (lanes, 8, 4) if int(extent) % n == 0 and int(extent) >= 2 * n]
    if widths:
        schedule.rfactor(schedule.split(loops[-1], [None, widths[0]])[1], -1)


def _schedule_nest(schedule: Any, block: Any, lanes: int) -> None:
    """Threads share the outer loops, and the last output axis is cut into vectors."""
    loops, variables = list(schedule.get_loops(block)), list(schedule.get(block).iter_vars)
    extents = [schedule.get(loop).extent for loop in loops]
    if len(loops) != len(variables) or not all(isinstance(n, tirx.IntImm) for n in extents):
        return
    is_spatial = [var.iter_type == tirx.IterVar.DataPar for var in variables]
    spatial = [loop for loop, flag in zip(loops, is_spatial, strict=True) if flag]
    reduced = [loop for loop, flag in zip(loops, is_spatial, strict=True) if not flag]
    if not spatial:
        return
    length = int(schedule.get(spatial[-1]).extent)
    width = next(n for n in (4 * lanes, 2 * lanes, lanes, 8, 4, 1) if length % n == 0)
    vector = []
    if width > 1 and _runs_along_memory(schedule.get(block), variables[len(spatial) - 1].var):
        spatial[-1], inner = schedule.split(spatial[-1], [None, width])
        vector = [inner]
    schedule.reorder(*spatial, *reduced, *vector)
    if math.prod(map(int, extents)) >= _PARALLEL_ELEMENTS:
        sizes = [int(schedule.get(loop).extent) for loop in spatial]
        enough = (n for n in range(1, len(sizes)) if math.prod(sizes[:n]) >= _ENOUGH_TASKS)
        schedule.parallel(schedule.fuse(*spatial[: next(enough, len(sizes))]))
    if vector:
        schedule.vectorize(vector[0])
        if reduced:
            schedule.decompose_reduction(block, reduced[0])


def _runs_along_memory(block: Any, var: Any) -> bool:
    """Whether `var` moves only the last index of what is read. Otherwise vectors need gathers."""
    return not any(
        used.same_as(var)
        for read in block.reads
        for axis in list(read.region)[:-1]
        for used in tirx.analysis.undefined_vars(axis.min)
    )
