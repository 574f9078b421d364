"""Accuracy as scikit-learn defines it, and mean average precision as COCO does."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modeldrop.fleet.local.datasets import Corners, Truth
from modeldrop.runtimes.base import Array

_IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MAX_PER_CLASS = 100


class Detection(NamedTuple):
    name: str
    score: float
    box: Corners


def classification(pairs: Sequence[tuple[str, str | None]]) -> dict[str, Any]:
    """Of each file's right class and its answer, which is None where the model gave none."""
    counts = Counter(pairs)
    wanted, given = Counter(truth for truth, _ in pairs), Counter(answer for _, answer in pairs)
    classes = [
        {
            "label": name,
            "files": files,
            "precision": counts[name, name] / (given[name] or 1),
            "recall": counts[name, name] / files,
            "f1": 2 * counts[name, name] / (given[name] + files),
        }
        for name, files in sorted(wanted.items())
    ]
    return {
        "accuracy": sum(counts[name, name] for name in wanted) / len(pairs),
        "classes": classes,
        "confusions": [
            {"truth": truth, "answer": answer, "files": files}
            for (truth, answer), files in counts.most_common()
            if truth != answer
        ],
    }


class AveragePrecision:
    """Takes pictures one at a time, and keeps only each detection's score and whether it hit."""

    def __init__(self) -> None:
        self._objects: Counter[str] = Counter()
        self._scores: dict[str, list[float]] = defaultdict(list)
        self._outcomes: dict[str, list[Array]] = defaultdict(list)

    def add(self, truths: Sequence[Truth], detections: Sequence[Detection]) -> None:
        self._objects.update(str(truth.name) for truth in truths if not truth.crowd)
        for name in {each.name for each in detections}:
            found = sorted((d for d in detections if d.name == name), key=lambda d: -d.score)
            del found[_MAX_PER_CLASS:]
            self._scores[name] += [each.score for each in found]
            self._outcomes[name].append(_match([t for t in truths if t.name == name], found))

    def summary(self) -> dict[str, Any]:
        """Classes that the data never shows are left out, as in pycocotools."""
        by_iou = {name: self._by_iou(name) for name in sorted(self._objects)}
        means = np.mean(list(by_iou.values()), axis=0)
        return {
            "map": float(means.mean()),
            "map50": float(means[0]),
            "map75": float(means[5]),
            "classes": [
                {
                    "label": n,
                    "objects": self._objects[n],
                    "ap": ap.mean().item(),
                    "ap50": ap[0].item(),
                }
                for n, ap in by_iou.items()
            ],
        }

    def _by_iou(self, name: str) -> Array:
        precisions = np.zeros(len(_IOUS))
        if not self._scores[name]:
            return precisions
        order = np.argsort(-np.array(self._scores[name]), kind="stable")
        for at, outcomes in enumerate(np.concatenate(self._outcomes[name])[order].T):
            hits = np.cumsum(outcomes[outcomes != 0] > 0)
            precision = hits / np.arange(1, len(hits) + 1)
            # At each recall, the best precision at that recall or beyond; 0 past the last.
            best = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
            precisions[at] = best[np.searchsorted(hits / self._objects[name], _RECALLS)].mean()
        return precisions


def _match(truths: Sequence[Truth], found: Sequence[Detection]) -> Array:
    """For each detection, best first, and each IoU: 1 for a hit, -1 for a miss, 0 in a crowd."""
    outcomes = np.full((len(found), len(_IOUS)), -1, np.int8)
    if not truths:
        return outcomes
    boxes, crowd = np.array([t.box for t in truths]), np.array([t.crowd for t in truths])
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    taken = np.tile(crowd, (len(_IOUS), 1))
    for outcome, detection in zip(outcomes, found, strict=True):
        box = np.array(detection.box)
        sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
        shared, own = np.prod(sides.clip(0), axis=1), np.prod(box[2:] - box[:2])
        ious = shared / np.maximum(np.where(crowd, own, own + areas - shared), 1e-30)
        outcome[ious[crowd].max(initial=0) >= _IOUS] = 0
        free = np.where(taken, -1, ious)
        # Of two equal overlaps, pycocotools takes the later.
        best = len(truths) - 1 - free[:, ::-1].argmax(axis=1)
        hit = free.max(axis=1) >= _IOUS
        outcome[hit], taken[hit, best[hit]] = 1, True
    return outcomes
