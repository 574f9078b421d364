"""Applies a job's own `threshold`, `top_k` and `labels`."""

from functools import cached_property

from modeldrop.protocol.recipe import Recipe
from modeldrop.worker.decode.parameters import Selection
from modeldrop.worker.tasks.base import Prediction, Task
from modeldrop.worker.tensors import bad_input, shown


class Selector:
    def __init__(self, recipe: Recipe, task: Task | None) -> None:
        self._recipe, self._labels = recipe, task.labels if task else None

    def narrowed(self, task: Task, selection: Selection) -> Task:
        classes = None if selection.labels is None else self._classes(selection.labels, task)
        return task.narrowed(selection.top_k, selection.threshold, classes)

    def among(self, predictions: list[Prediction], selection: Selection | None) -> list[Prediction]:
        """For those of the user's code, whose labels may be any text. Their order stays."""
        threshold, top_k, labels = selection or Selection(None, None, None)
        threshold = self._recipe.threshold if threshold is None else threshold
        if threshold is not None:
            predictions = [p for p in predictions if p["score"] is None or p["score"] >= threshold]
        if labels is not None:
            names = [labels, *labels.split(",")] if isinstance(labels, str) else labels
            wanted = set(map(_key, names))
            predictions = [p for p in predictions if wanted & {_key(p["label"]), _key(p["index"])}]
        return predictions[: top_k or self._recipe.top_k]

    def _classes(self, wanted: str | list[str | int], task: Task) -> set[int]:
        if isinstance(wanted, str):
            wanted = [wanted] if _key(wanted) in self._by_name else [*wanted.split(",")]
        classes: set[int] = set()
        count = len(task.labels) if task.labels else 2**31
        for each in wanted:
            key = _key(each)
            if isinstance(each, str) and key in self._by_name:
                classes |= self._by_name[key]
            elif key.isascii() and key.isdigit() and len(key) < 11 and int(key) < count:
                classes.add(int(key))
            else:
                raise bad_input(
                    f"parameter labels has {shown(each)}, which is no class of the model"
                )
        return classes

    @cached_property
    def _by_name(self) -> dict[str, set[int]]:
        """ImageNet's labels list synonyms. Each names its class, unless it is another's label."""
        whole: dict[str, set[int]] = {}
        parts: dict[str, set[int]] = {}
        for index, label in enumerate(self._labels or ()):
            if label:
                whole.setdefault(_key(label), set()).add(index)
                for part in label.split(","):
                    parts.setdefault(_key(part), set()).add(index)
        return parts | whole


def _key(name: object) -> str:
    return str(name).strip().casefold()
