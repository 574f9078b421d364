"""Adds compiled variants to an operator's models, and fixes the sizes that those need.

A TVM library takes one size. To share a release with it, the source itself is changed to take no
other. Every device, of whatever version, then refuses other sizes, whichever variant it serves.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modeldrop.compiler.inspection import Report, inspect
from modeldrop.compiler.shapes import fix, inputs_of, open_inputs
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import read_recipe
from modeldrop.protocol.release import Platform
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import Signature
from modeldrop.worker.decode.image import PictureInput
from modeldrop.worker.synthetic import seeded_inputs


def with_variants(
    given: list[Report],
    recipe: Mapping[str, Any],
    platforms: Sequence[Platform] | None,
    scratch: Path,
    notify: Notify,
    stays_open: bool,
) -> tuple[list[Report], list[Report]]:
    """The given models, at the recipe's size if a library needs that, and those that were built.

    Without `platforms` nothing is built.
    """
    if platforms is not None and not platforms:
        raise Rejected(
            Code.NOT_FOUND, "--optimize builds for the target's devices, and none has reported yet"
        )

    def note(text: str) -> None:
        notify(Notice("note", printable(text)))

    def build(source: Report, *runtimes: str) -> list[Report]:
        if not platforms:
            return []
        from modeldrop.compiler.driver import optimize

        def progress(text: str) -> None:
            notify(Notice("compile", text))

        paths = optimize(source.path, platforms, scratch, note, progress, runtimes)
        return list(map(inspect, paths))

    # A library from plain TVM has no description, and may take any size.
    has_library = any(report.runtime == "tvm" and report.description for report in given[1:])
    is_wanted = has_library or any("tvm" in each.runtimes for each in platforms or ())
    shapes = recipe_shapes(given[0], recipe) if is_wanted else {}
    fixed = None
    if shapes and stays_open:
        note(
            f"devices serve this model with open sizes, so they stay open. To let TVM race at "
            f"{described(shapes)}, pass --allow-interface-change"
        )
    elif shapes:
        with contextlib.suppress(Rejected):  # One of the variants is made for other sizes.
            fixed = [fix(report, shapes, scratch) for report in given]
    if fixed is None:
        if has_library and open_inputs(given[0]):
            note("the source has open sizes, so the TVM library races only with --shape")
        return given, build(given[0], "tvm", "mnn")
    if (libraries := build(fixed[0], "tvm")) or has_library:
        note(f"size: {described(shapes)} (from the recipe, for TVM). Other sizes are refused")
        given = fixed
    return given, libraries + build(given[0], "mnn")


def recipe_shapes(report: Report, document: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Empty unless the recipe brings every picture to one size."""
    picture = read_recipe(document).picture
    if not (picture and open_inputs(report)) or picture.resize == "cover" or "code" in document:
        return {}
    signature = Signature("", inputs_of(report), ())
    try:
        geometry = PictureInput(signature, picture, 0).geometry
    except Rejected:  # The picture is one of several inputs.
        return {}
    return {name: array.shape for name, array in seeded_inputs(signature, geometry, 0).items()}


def described(shapes: Mapping[str, Sequence[int]]) -> str:
    return printable(", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()))
