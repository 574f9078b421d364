"""Chooses a release's task, and applies it to each item of a job."""

from collections.abc import Mapping
from typing import Any

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe, TaskName
from modeldrop.runtimes.base import Array, Signature
from modeldrop.worker.decode.image import Geometry, Placement
from modeldrop.worker.tasks.anomaly import Reconstruction
from modeldrop.worker.tasks.base import Labels, Task, misfit
from modeldrop.worker.tasks.classification import Classification
from modeldrop.worker.tasks.detection import Detection
from modeldrop.worker.tasks.embedding import Embedding
from modeldrop.worker.tasks.heads.ssd import has_ssd_head
from modeldrop.worker.tasks.keypoints import Keypoints, is_point_list
from modeldrop.worker.tasks.segmentation import Segmentation
from modeldrop.worker.tensors import MAX_BATCH, described

TASKS: dict[TaskName, type[Task]] = {
    "classification": Classification,
    "detection": Detection,
    "segmentation": Segmentation,
    "keypoints": Keypoints,
    "embedding": Embedding,
    "reconstruction": Reconstruction,
}
_WHOLE = Placement()


def make_task(
    recipe: Recipe,
    labels: Labels,
    signature: Signature,
    geometry: Geometry | None,
    outputs: Mapping[str, Array],
) -> Task | None:
    """`outputs` are from a trial run. Labels alone are enough where the shapes leave no doubt."""
    if recipe.task is None and recipe.detection is None and labels is None:
        return None
    name = recipe.task or evident_task(recipe, labels, signature, outputs)
    task = TASKS[name](recipe, labels, signature, geometry)
    task.fit(outputs)
    return task


def evident_task(
    recipe: Recipe, labels: Labels, signature: Signature, outputs: Mapping[str, Array]
) -> TaskName:
    if recipe.detection or has_ssd_head(outputs):
        return "detection"
    arrays = [array for name, array in outputs.items() if recipe.output in (None, name)]
    if len(arrays) == 1:
        shape, count = arrays[0].shape, len(labels or ())
        sizes = [size for size in shape if size != 1]
        if len(sizes) <= 1:
            return "classification"
        if is_point_list(shape) and shape[-2] == count:
            return "keypoints"
        if len(shape) >= 3 and len(sizes) == 2 and arrays[0].dtype in ("int32", "int64"):
            return "segmentation"
        if len(shape) == 3 and (shape[2] == count + 5 or shape[1] == count + 4):
            return "detection"
    elif recipe.output:
        return "classification"  # Which then names the outputs that there are.
    gives = ", ".join(map(described, signature.outputs))
    raise misfit(
        f"{len(labels or ())} labels do not show how to read {gives}: "
        f"give a --recipe with a task ({', '.join(TASKS)})"
    )


def answer(
    task: Task,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    placement: Placement | None,
) -> dict[str, Any]:
    items = 1
    for spec in task.signature.inputs:
        if spec.shape[:1] == (1,) or (len(spec.shape) > 1 and spec.shape[0] == -1):
            items = max(items, len(inputs[spec.name]))
    if items == 1:
        return task.read(inputs, outputs, placement or _WHOLE)
    if items > MAX_BATCH:
        raise Rejected(Code.TOO_LARGE, f"the batch has {items} items, and the limit is {MAX_BATCH}")
    if any(array.shape[:1] != (items,) for array in outputs.values()):
        # The first dimension was no batch after all: time, say.
        return task.read(inputs, outputs, _WHOLE)
    merged: dict[str, list[Any]] = {"predictions": []}
    for item in range(items):
        fields = task.read(_item(inputs, item, items), _item(outputs, item, items), _WHOLE)
        merged["predictions"] += [each | {"item": item} for each in fields.pop("predictions")]
        for name, value in fields.items():
            merged.setdefault(f"{name}s", []).append(value)
    return merged


def _item(arrays: Mapping[str, Array], item: int, items: int) -> dict[str, Array]:
    return {
        name: array[item : item + 1] if array.shape[:1] == (items,) else array
        for name, array in arrays.items()
    }
