"""Kernels that call routines.c. TVM's own need a library that devices do not load."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm import relax, te, tirx

from modeldrop.compiler.tvm.graph import Shape, dtype_of, shape_of

_SOURCE = Path(__file__).with_suffix(".c")
_TOP_K, _DETECT = "top_k", "detect"
_EXACT_IN_FLOAT = ("float32", "float16", "int8", "uint8", "int16", "uint16")


def sources(kernels: Iterable[str]) -> list[str]:
    """What must be compiled into a library that has these kernels."""
    return [str(_SOURCE)] if any(name.startswith((_TOP_K, _DETECT)) for name in kernels) else []


def top_k(builder: Any, value: Any, k: int, axis: int, largest: bool) -> tuple[Any, Any]:
    """The values, and their places as int64."""
    value = builder.normalize(value)
    dtype, order = dtype_of(value), list(range(len(_sizes(value))))
    if dtype not in _EXACT_IN_FLOAT:
        raise ValueError(f"it ranks {dtype} values")
    order[axis], order[-1] = order[-1], order[axis]
    rows = builder.emit(relax.op.astype(relax.op.permute_dims(value, order), "float32"))
    *outer, length = _sizes(rows)
    if not 0 < k <= length:
        raise ValueError(f"it takes {k} of {length} values")
    results = [((*outer, k), "float32"), ((*outer, k), "int64")]
    numbers = [math.prod(outer), length, k, 1.0 if largest else -1.0]
    values, places = _call(builder, _TOP_K, [rows], results, numbers)
    return (
        builder.emit(relax.op.astype(relax.op.permute_dims(values, order), dtype)),
        builder.emit(relax.op.permute_dims(places, order)),
    )


def detect(builder: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """From an SSD's box codes, scores and anchors to its boxes, classes, scores and count."""
    codes, scores, anchors = inputs = [builder.emit(each) for each in inputs]
    (batch, boxes, code_size), columns = _sizes(codes), _sizes(scores)[-1]
    classes, most, labels = (
        int(options[key]) for key in ("num_classes", "max_detections", "max_classes_per_detection")
    )
    sizes = (batch, _sizes(scores), _sizes(anchors))
    if sizes != (1, (1, boxes, columns), (boxes, 4)) or code_size < 4:
        raise ValueError("its boxes, scores and anchors do not fit each other")
    if not (0 < classes <= columns <= classes + 1 and most > 0 and labels > 0):
        raise ValueError("its numbers of classes and detections do not fit its inputs")
    by_class = bool(options.get("use_regular_nms"))
    pools, slots = classes if by_class else 1, most * labels
    results = [(1, slots, 4), (1, slots), (1, slots), (1,)]
    room = [(boxes, 4), (pools, boxes), (pools,), (pools,)]
    in_pool = int(options.get("detections_per_class", 100)) if by_class else most
    numbers: list[float] = [boxes, code_size, columns, classes, by_class, most, in_pool, labels]
    numbers += [float(options[f"nms_{key}_threshold"]) for key in ("score", "iou")]
    numbers += [float(options[f"{key}_scale"]) for key in "yxhw"]
    tensors = [(shape, "float32") for shape in (*results, *room)]
    return _call(builder, _DETECT, inputs, tensors, numbers)[: len(results)]


def _sizes(value: Any) -> Shape:
    if (shape := shape_of(value)) is None:
        raise ValueError("the size of its input is not known until the model runs")
    return shape


def _call(
    builder: Any,
    name: str,
    inputs: Sequence[Any],
    results: Sequence[tuple[Shape, str]],
    numbers: Sequence[float],
) -> list[Any]:
    scalars = [
        tirx.const(each, "float32") if isinstance(each, float) else tirx.const(int(each), "int32")
        for each in numbers
    ]

    def body(ins: Any, outs: Any) -> Any:
        pointers = [buffer.data for buffer in (*ins, *outs)]
        return tirx.call_extern("int32", f"modeldrop_{name}", *pointers, *scalars)

    def kernel(*tensors: Any) -> Any:
        shapes, dtypes = map(list, zip(*results, strict=True))
        return te.extern(shapes, list(tensors), body, name=name, dtype=dtypes)

    outputs = builder.emit_te(kernel, *inputs, primfunc_name_hint=name)
    return [builder.emit(relax.TupleGetItem(outputs, nth)) for nth in range(len(results))]
