"""Holds a compiled variant against its source, on made-up inputs. It belongs in a child process.

No fixed tolerance suits every model: healthy int8 kernels differ by dozens of steps, float ones by
a millionth. So the source is also run on nudged inputs and, if quantised, on other kernels, and the
variant may stray a few times as far as the source strays from itself.

An acceptance sample keeps only a sketch of each output. Here both outputs are at hand, so every
element is compared, and a single wrong one shows.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modeldrop.compiler.isolation import report_progress
from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes import base
from modeldrop.runtimes.base import DTYPES, Array, Model, Signature, Source, Tensors, TensorSpec
from modeldrop.worker.checks import tolerance

_TRIALS = 12
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))
_MARGIN = 4
_ONNX_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")


class _Gap(NamedTuple):
    """For one output on one input."""

    variant: float
    source: float
    floor: float
    shapes: str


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
    # A float input that the model quantises needs a stronger nudge to round differently.
    rounds = report.has_dynamic_range or any(name in report.operators for name in _ONNX_QUANTISERS)
    nudge = 4e-3 if rounds else 1e-6
    random = np.random.default_rng(0)
    gaps: dict[str, list[_Gap]] = {spec.name: [] for spec in wanted.outputs}
    for trial in range(_TRIALS):
        report_progress(f"comparing with the source on input {trial + 1} of {_TRIALS}")
        inputs = {spec.name: _made_up(spec, trial, random) for spec in offered.inputs}
        try:
            expected = _run(source, inputs)
        except Rejected:
            continue  # A healthy model may refuse made-up input.
        on_others = partial(_run, other_kernels, inputs) if other_kernels else None
        runs = tolerance.healthy_runs(wanted, partial(_run, source, inputs), on_others, nudge)
        healthy = [expected, *islice(runs, 2 if other_kernels else 1)]
        got = _run(variant, inputs)
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        for spec in wanted.outputs:
            truth, answer = expected[spec.name], got[spec.name]
            if answer.shape != truth.shape:
                raise Rejected(
                    Code.COMPILE_FAILED,
                    f"for {shapes}, output {spec.name} has the shape {list(answer.shape)}, "
                    f"and the source gives {list(truth.shape)}",
                )
            if np.isfinite(truth).any():
                own = max(_distance(spec, truth, run[spec.name]) for run in healthy)
                gap = _Gap(_distance(spec, truth, answer), own, _floor(spec, truth), shapes)
                gaps[spec.name].append(gap)
    for spec in wanted.outputs:
        _judge(spec, gaps[spec.name])
    return min(map(len, gaps.values()), default=0)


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


def _is_measure(spec: TensorSpec) -> bool:
    return bool(spec.scale) or DTYPES[spec.datatype].kind == "f"


def _distance(spec: TensorSpec, truth: Array, other: Array) -> float:
    """The largest difference or, for indexes and flags, the share of values that differ."""
    if other.shape != truth.shape:
        return 0.0
    if not _is_measure(spec):
        return float(np.mean(truth != other))
    finite = np.isfinite(truth)
    difference = np.abs(truth[finite].astype(np.float64) - other[finite])
    return float(np.nan_to_num(difference, nan=np.inf, posinf=np.inf).max())


def _floor(spec: TensorSpec, truth: Array) -> float:
    """What is let through even where the source never strays."""
    if spec.scale:
        return 2.0
    if not _is_measure(spec):
        return 1e-3
    largest = float(np.abs(truth[np.isfinite(truth)]).max())
    return 1e-6 + largest * (1e-2 if spec.datatype == "FP16" else 1e-3)


def _judge(spec: TensorSpec, gaps: list[_Gap]) -> None:
    # Rounding shows on a few inputs only, and not on the same ones for all kernels.
    rough = [gap.source for gap in gaps if gap.floor < gap.source < np.inf]
    usual = float(np.median(rough)) if rough else 0.0
    beyond = [gap for gap in gaps if gap.variant > gap.floor + max(_MARGIN * gap.source, usual)]
    if len(beyond) > (len(gaps) // 4 if rough or spec.scale else 0):
        worst = max(beyond)
        amount = f"by {worst.variant:.3g}" + (" steps" if spec.scale else "")
        raise Rejected(
            Code.COMPILE_FAILED,
            f"output {spec.name} differs from the source's on {len(beyond)} of {len(gaps)} inputs, "
            f"{amount if _is_measure(spec) else f'in {worst.variant:.0%} of its values'} "
            f"for {worst.shapes}",
        )
