"""Chooses a release's task, and applies it to each item of a job."""

from collections.abc import Mapping
from typing import Any

from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import Array, Signature
from modeldrop.worker.pictures import Geometry, Placement
from modeldrop.worker.tasks import Classification, Labels, Task


def make_task(
    recipe: Recipe,
    labels: Labels,
    signature: Signature,
    geometry: Geometry | None,
    outputs: Mapping[str, Array],
) -> Task | None:
    if recipe.task is None and labels is None:
        return None
    task = Classification(recipe, labels, signature)
    task.fit(outputs)
    return task


def answer(
    task: Task,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    placement: Placement | None,
) -> dict[str, Any]:
    return task.read(inputs, outputs, placement or Placement())
