"""Finds the operator behind a failure in one of TVM's passes, whose errors name none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax

from modeldrop.compiler.tvm.graph import Node
from modeldrop.compiler.tvm.refusal import refusing
from modeldrop.protocol.errors import ModeldropError


@contextmanager
def blaming(module: Any) -> Iterator[None]:
    """After a failure, each operator of `module` is made into a kernel alone, until one fails."""
    main = module["main"]
    with refusing("the model"):
        try:
            yield
        except ModeldropError:
            raise
        except Exception:
            for block in main.body.blocks:
                for node in (Node(binding.var, binding.value) for binding in block.bindings):
                    if node.op and not node.op.startswith("call_"):
                        with refusing(f"the operator {node.op.removeprefix('nn.')}"):
                            _write_kernel(node)
            raise


def _write_kernel(node: Node) -> None:
    builder = relax.BlockBuilder()
    inputs = {var: relax.Var("x", var.ty) for var in relax.analysis.free_vars(node.value)}

    def renamed(arg: Any) -> Any:
        is_tuple = isinstance(arg, relax.Tuple)
        return relax.Tuple([*map(renamed, arg.fields)]) if is_tuple else inputs.get(arg, arg)

    with builder.function("main", list(inputs.values())):
        builder.emit_func_output(relax.Call(node.value.op, [*map(renamed, node.args)], node.attrs))
    passes = [relax.transform.DecomposeOpsForInference(), relax.transform.LegalizeOps()]
    tvm.transform.Sequential(passes)(builder.get())
