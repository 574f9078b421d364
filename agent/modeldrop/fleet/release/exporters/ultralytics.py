"""Ultralytics' metadata: properties of an ONNX file, or a zip archive appended to a TFLite file."""

import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from modeldrop.fleet.release.exporters.base import Export, Facts
from modeldrop.fleet.release.labels import MAX_LABEL_BYTES, labels_in, parse_literal
from modeldrop.protocol.text import printable

_HEADS = {"detect": None, "segment": "yolo-seg", "pose": "yolo-pose", "obb": "yolo-obb"}
_ARCHIVED = ("metadata.json", "temp_meta.txt", "meta.txt", "TFLITE_ULTRALYTICS_METADATA.json")


def read(export: Export) -> Facts | None:
    metadata = _archived(export) if export.report.runtime == "litert" else export.report.metadata
    # YOLOv5 writes only its names and its stride.
    if "names" not in metadata or not metadata.keys() & {"task", "stride"}:
        return None

    def value(key: str) -> Any:
        found = metadata.get(key)
        return parse_literal(found) if isinstance(found, str) else found

    task, labels = metadata.get("task", "detect"), labels_in(value("names"))
    if "task" not in metadata and all(len(s.shape) == 2 for s in export.signature.outputs):
        return None  # YOLOv5's classifiers, whose scaling is not that of its detectors
    picture: dict[str, Any] = {"resize": "letterbox", "mean": 0, "std": 255}
    if size := value("imgsz"):
        picture["height"], picture["width"] = (
            size if isinstance(size, list | tuple) else (size, size)
        )
    if task == "classify":
        recipe = {
            "task": "classification",
            "activation": "none",
            "picture": picture | {"resize": "crop"},
        }
        return Facts("Ultralytics' metadata", recipe, labels)
    if task not in _HEADS:
        export.notes.append(printable(f"modeldrop has no task for Ultralytics' {task!r:.40}"))
        return None
    head = _HEADS[task] or _plain_head(export, metadata, len(labels))
    detection: dict[str, Any] = {"head": head} if head else {}
    if head == "rtdetr":
        picture["resize"] = "stretch"
    if task == "pose" and (shape := value("kpt_shape")):
        detection["keypoints"] = list(shape)
    recipe = {"task": "detection", "picture": picture, "detection": detection}
    return Facts("Ultralytics' metadata", recipe, labels)


def _plain_head(export: Export, metadata: Mapping[str, Any], classes: int) -> str | None:
    """Not every version says `end2end`, but the output's shape shows it."""
    kind = str(metadata.get("head") or metadata.get("description", "")).lower().replace("-", "")
    if "rtdetr" in kind.split(" trained on ")[0]:
        return "rtdetr"
    shapes = [spec.shape for spec in export.signature.outputs]
    if "task" not in metadata or len(shapes) != 1 or len(shapes[0]) != 3:
        return None
    if shapes[0][2] == 6:
        return "end2end"
    return "yolov8" if shapes[0][1] == 4 + classes else None


def _archived(export: Export) -> Mapping[str, Any]:
    try:
        with zipfile.ZipFile(export.report.path) as archive:
            name = next((name for name in _ARCHIVED if name in archive.namelist()), None)
            if name is None:
                return {}
            with archive.open(name) as file:
                return dict(parse_literal(file.read(MAX_LABEL_BYTES).decode()))
    except zipfile.BadZipFile:
        return {}
    except (zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(error) from None
