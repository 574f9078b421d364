"""Deciding which of a source's results say something new."""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any

from modeldrop.device.jobs.predictions import predictions_in

_NEXT_KEY = re.compile(rb',"(\w+)":')


class ChangeFilter:
    """A state is whatever should be the same from frame to frame, such as the labels' counts."""

    def __init__(self, hold_frames: int, heartbeat_s: float) -> None:
        self._hold_frames, self._heartbeat_s = hold_frames, heartbeat_s
        self._published: Hashable = None
        self._latest: Hashable = None
        self._held_frames, self._published_at = 0, -math.inf

    def passes(self, state: Hashable, now: float) -> bool:
        self._held_frames = self._held_frames + 1 if state == self._latest else 1
        self._latest, quiet_s = state, now - self._published_at
        if state is None:
            due = True
        elif state == self._published:
            due = quiet_s >= self._heartbeat_s
        else:
            # A heartbeat waits for a frame that is no flicker, but not in a scene that never rests.
            due = self._held_frames >= self._hold_frames or quiet_s >= 1.5 * self._heartbeat_s
        if due:
            self._published, self._published_at = state, now
        return due


def state_of(result: bytes, header_length: int) -> Hashable:
    """The labels of a result and their counts. With no predictions, each result is a change."""
    try:
        predictions, _, end = predictions_in(result, header_length)
        following = _NEXT_KEY.match(result, end)
        return _counts(predictions, [following[1].decode()] if following else [])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def _counts(predictions: list[dict[str, Any]], keys: Collection[str]) -> Hashable:
    """Every box, point and class of a mask counts. Of a classifier's ranking only the first does.

    `keys` are those beside the predictions.
    """
    if not predictions and ("embedding" in keys or "embeddings" in keys):
        return None
    located = [each for each in predictions if "mask" in keys or "box" in each or "point" in each]
    found: Counter[Hashable] = Counter()
    for each in located or predictions[:1]:
        then = each.get("then", {})
        second = then.get("code") or _counts(then.get("predictions", []), then)
        found[each["label"] or each["index"], second] += 1
    return frozenset(found.items())
