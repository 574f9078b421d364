"""The classes and scores of a model's recent predictions, by which a changed scene shows."""

from collections import Counter
from collections.abc import Iterable

from modeldrop.protocol.status import Histogram

RECENT = 512
_CLASSES, _BINS, _LABEL_CHARS = 8, 10, 64


def histogram(recent: Iterable[tuple[str | None, float | None]]) -> Histogram:
    """A result with nothing in it is `(None, None)`."""
    labels: Counter[str] = Counter()
    scores, total, empty = [0] * _BINS, 0, 0
    for label, score in recent:
        total += 1
        empty += label is None and score is None
        if label is not None:
            labels[label[:_LABEL_CHARS]] += 1
        if score is not None:
            scores[int(min(_BINS - 1, max(0, score * _BINS)))] += 1
    classes = dict(labels.most_common(_CLASSES))
    other = total - empty - sum(classes.values())
    return Histogram(classes=classes, other=other, empty=empty, scores=tuple(scores))
