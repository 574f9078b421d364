"""Holds a compiled variant against its source, on made-up inputs. It belongs in a child process.

The tolerance is measured as for an acceptance sample, with lower floors since the CPU is the same.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes import base
from modeldrop.runtimes.base import DTYPES, Array, Model, Signature, Source, Tensors, TensorSpec
from modeldrop.worker.checks import tolerance

_TRIALS = 12
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))
_ONNX_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")


def compare(model: Path, report: Report, variant: Source) -> int:
    """On how many inputs the two were compared. Raises Rejected(COMPILE_FAILED) if they differ."""
    title = RUNTIMES[variant.runtime].title
    files = Source(report.runtime, {"model": str(model)})
    source, other_kernels = base.load(files, 1), base.load_on_other_kernels(files)
    try:
        with np.errstate(all="ignore"):
            return _compare(source, other_kernels, base.load(variant, 1), report)
    except Rejected as error:
        raise Rejected(Code.COMPILE_FAILED, f"the {title} variant is wrong: {error}") from None


def _compare(source: Model, other_kernels: Model | None, variant: Model, report: Report) -> int:
    wanted, offered = (model.describe().signatures[0] for model in (source, variant))
    _check_interface(wanted, offered)
    rounds_floats = any(name in report.operators for name in _ONNX_QUANTISERS)
    quantized = rounds_floats or other_kernels is not None
    random, compared, ever_stable = np.random.default_rng(0), 0, False
    strays: dict[str, list[str]] = {spec.name: [] for spec in wanted.outputs}
    for trial in range(_TRIALS):
        inputs = {spec.name: _made_up(spec, trial, random) for spec in offered.inputs}
        try:
            expected = _run(source, inputs)
        except Rejected:
            continue  # A healthy model may refuse made-up input.
        healthy = tolerance.healthy_runs(
            wanted,
            partial(_run, source, inputs),
            partial(_run, other_kernels, inputs) if other_kernels else None,
            # A float input that the model quantises needs a stronger nudge to round differently.
            3e-5 if rounds_floats else 1e-6,
        )
        reference = tolerance.calibrate(
            wanted, expected, healthy, quantized=quantized, floors=tolerance.ON_THIS_CPU
        )
        got = _run(variant, inputs)
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        if problem := tolerance.wrong_form(reference, offered, got):
            raise Rejected(Code.COMPILE_FAILED, f"for {shapes}, {problem}")
        for name, how_far in tolerance.too_far(reference, wanted, got):
            strays[name].append(f"for {shapes} it is {how_far}")
        compared += any(np.isfinite(array).any() for array in expected.values())
        ever_stable |= bool(reference.sketches)
    for name, found in strays.items():
        # Rounding shows on a few inputs only, and not on the same ones for all kernels.
        if len(found) > (compared // 4 if quantized else 0):
            raise Rejected(
                Code.COMPILE_FAILED,
                f"output {name} differs from the source's on {len(found)} of {compared} inputs: "
                f"{found[0]}",
            )
    return compared if ever_stable else 0


def _check_interface(wanted: Signature, offered: Signature) -> None:
    for role, ours, theirs in (
        ("inputs", wanted.inputs, offered.inputs),
        ("outputs", wanted.outputs, offered.outputs),
    ):
        if list(_outline(ours)) != list(_outline(theirs)):
            raise Rejected(
                Code.COMPILE_FAILED,
                f"its {role} are {', '.join(_outline(theirs))}, "
                f"and the source's are {', '.join(_outline(ours))}",
            )


def _outline(specs: tuple[TensorSpec, ...]) -> Iterator[str]:
    """Shapes are left to the runs, since a variant may fix an open one."""
    for spec in specs:
        quantised = f" (scale {spec.scale:g}, zero point {spec.zero_point})" if spec.scale else ""
        yield f"{spec.name} {spec.datatype}{quantised}"


def _run(model: Model, inputs: Tensors, change: tolerance.Change = dict) -> Tensors:
    outputs = model.infer(change(inputs), model.describe().signatures[0].name)
    return {name: array.copy() for name, array in outputs.items()}


def _made_up(spec: TensorSpec, trial: int, random: np.random.Generator) -> Array:
    dtype, larger = DTYPES[spec.datatype], trial % 4 == 3
    shape = [
        size if size != -1 else (64 if axis else 1) * (1 + larger)
        for axis, size in enumerate(spec.shape)
    ]
    if dtype.kind == "f":
        low, high = _FLOAT_RANGES[trial % len(_FLOAT_RANGES)]
    elif spec.scale or spec.datatype in ("UINT8", "INT8"):
        # Full-range noise alone would saturate many a classifier, whatever its weights.
        limits = np.iinfo(dtype)
        low, high = np.sort(random.uniform(limits.min, limits.max, 2))
    else:
        # Other whole numbers are indexes, counts and flags.
        return np.asarray(random.integers(0, 1 + trial % 3, shape, endpoint=trial > 0), dtype)
    return np.asarray(random.uniform(low, high, shape), dtype)
