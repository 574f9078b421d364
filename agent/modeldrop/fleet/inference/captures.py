"""Saving the inputs that devices were unsure about, for retraining."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.schema import Schema
from modeldrop.protocol.status import Number
from modeldrop.protocol.topics import Address, check_name, is_name
from modeldrop.transport.mqtt.codec import Message
from modeldrop.worker.decode import npy
from modeldrop.worker.decode.audio import sound_format
from modeldrop.worker.decode.image import picture_format

INDEX = "index.jsonl"
_SUFFIXES = {npy.MAGIC: "npy", b"PK\x03\x04": "npz", b"{": "json", b"[": "json"}


Fraction = Annotated[float, Field(ge=0, le=1)]


class Corners(Schema):
    xmin: Fraction
    ymin: Fraction
    xmax: Fraction
    ymax: Fraction


class CapturedBox(Schema):
    label: str | None = None
    index: int | None = None
    score: Number | None = None
    box: Corners

    @property
    def name(self) -> str:
        return self.label or str(self.index)


class About(Schema):
    """A capture's user property `result`. Release 0.1.0 and MQTT 3.1.1 carry none."""

    model_version: str | None = None
    source: str | None = None
    boxes: list[CapturedBox] | None = None
    """Absent for a classifier, and null where the boxes were too many to send."""
    crops: bool = False
    """Whether the boxes are another model's, each with this model's best class."""

    @property
    def has_boxes(self) -> bool:
        return "boxes" in self.model_fields_set


async def save_captures(
    config: Config,
    model: str,
    folder: Path,
    *,
    device: str | None,
    count: int | None,
    on_listening: Callable[[], None],
    on_saved: Callable[[dict[str, Any]], None],
) -> None:
    """Run until `count` are saved. Each is a file, and a line in the folder's index."""
    check_name(model, "model")
    source = "+" if device is None else check_name(device, "device")
    folder.mkdir(parents=True, exist_ok=True)
    arrivals: asyncio.Queue[tuple[Address, Message]] = asyncio.Queue()
    async with connect(config, for_jobs=True) as connection:
        with connection.handling(lambda *arrival: arrivals.put_nowait(arrival)):
            await connection.subscribe([connection.topics.captures(source, model, "+")])
            on_listening()
            saved = 0
            while saved != count:
                if row := _save(folder, *await arrivals.get()):
                    saved += 1
                    on_saved(row)


def _save(folder: Path, address: Address, message: Message) -> dict[str, Any] | None:
    """None for a name that no device would use, and for a capture that came twice."""
    if not (is_name(address.device) and is_name(address.tail or "")):
        return None
    name = f"{address.device}-{address.tail}.{_suffix(message.payload)}"
    try:
        with (folder / name).open("xb") as file:
            file.write(message.payload)
    except FileExistsError:
        return None
    row = {"file": name, "device": address.device, "model": address.model, "time": time.time()}
    row |= _top_prediction(message.user or {}) | {"model_version": None, "source": None}
    try:
        about = About.decode((message.user or {}).get("result", "{}").encode(errors="replace"))
        row |= about.model_dump(exclude_unset=True)
    except Rejected:
        row["boxes"] = None
    with (folder / INDEX).open("a") as index:
        print(json.dumps(row), file=index)
    return row


def _suffix(data: bytes) -> str:
    if kind := picture_format(data):
        return "jpg" if kind == "JPEG" else kind.lower()
    if kind := sound_format(data):
        return kind.lower()
    return next((suffix for magic, suffix in _SUFFIXES.items() if data.startswith(magic)), "bin")


def _top_prediction(properties: dict[str, str]) -> dict[str, Any]:
    """MQTT 3.1.1 carries none."""
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        label, score = json.loads(properties["label"]), float(properties["score"])
        if isinstance(label, str | None) and math.isfinite(score):
            return {"label": label, "score": score}
    return {"label": None, "score": None}
