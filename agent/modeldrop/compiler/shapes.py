"""Fixing the sizes that a model leaves to each job."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from modeldrop.compiler.formats import litert, onnx
from modeldrop.compiler.inspection import Report, inspect
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import TensorSpec

Shapes = Mapping[str, Sequence[int]]
"""By input. The name of a model's only input may be left empty."""

_MAX_VALUES = 1 << 28


def inputs_of(report: Report) -> tuple[TensorSpec, ...]:
    return report.description.signatures[0].inputs if report.description else ()


def open_inputs(report: Report) -> list[TensorSpec]:
    """Those with an open size other than the batch."""
    return [spec for spec in inputs_of(report) if -1 in spec.shape[1:]]


def fix(report: Report, shapes: Shapes, scratch: Path) -> Report:
    """A copy of the model that takes these shapes and no others."""
    if report.description is None or not shapes:
        return report
    named = dict(_checked(report, name, shape) for name, shape in shapes.items())
    if all(spec.shape == named.get(spec.name, spec.shape) for spec in inputs_of(report)):
        return report
    if report.runtime not in ("litert", "onnx"):
        raise Rejected(
            Code.BAD_INPUT, f"--shape cannot change {report.path}: compile it with that --shape"
        )
    path = Path(tempfile.mkdtemp(dir=scratch), report.path.name)
    (litert if report.runtime == "litert" else onnx).write_with_shapes(report.path, named, path)
    return replace(report, path=path, description=inspect(path).description)


def _checked(report: Report, name: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    inputs = {spec.name: spec for spec in inputs_of(report)}
    spec = inputs.get(name or (min(inputs) if len(inputs) == 1 else ""))
    if spec is None:
        problem = f"must name an input of {report.path.name}: {', '.join(inputs) or 'it has none'}"
    elif not all(isinstance(size, int) and size > 0 for size in shape):
        problem = f"takes whole numbers above 0, not {list(shape)}"
    elif math.prod(shape) > _MAX_VALUES:
        problem = f"{list(shape)} has more than {_MAX_VALUES} values"
    elif len(shape) != len(spec.shape) or any(
        stated not in (-1, size) for stated, size in zip(spec.shape, shape, strict=True)
    ):
        problem = f"{list(shape)} does not fit {spec.name}, which is {list(spec.shape)}"
    else:
        return spec.name, tuple(shape)
    raise Rejected(Code.BAD_INPUT, printable(f"--shape {problem}"))
