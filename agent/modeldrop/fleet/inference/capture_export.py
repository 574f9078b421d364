"""Saved captures as a data set: COCO annotations for boxes, or else a folder for each class."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from modeldrop.fleet.inference.captures import INDEX, About
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.worker.decode.image import picture_format, upright_image

_NOTE = "MODEL-LABELLED.md"
_WARNING = "These labels are model-labelled: no person has checked them."
_MAX_PIXELS = 200_000_000


class _Row(About):
    file: str
    model: str = ""
    device: str = ""
    label: str | None = None


def check_target(out: Path) -> None:
    """An export never overwrites, since people correct its labels."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Rejected(Code.CONFLICT, f"{out} is not an empty folder: name a new one")


def export(folder: Path, model: str, out: Path) -> tuple[int, int]:
    """How many of the model's captures in `folder` were written, and how many were left out."""
    check_target(out)
    if not (folder / INDEX).is_file():
        raise Rejected(Code.NOT_FOUND, f"{folder} holds no captures")
    rows = [row for row in _rows(folder / INDEX) if row.model == model]
    present = [row for row in rows if (folder / Path(row.file).name).is_file()]
    out.mkdir(parents=True, exist_ok=True)
    has_boxes = any(row.boxes is not None and not row.crops for row in present)
    is_classifier = any(row.crops or (row.label and not row.has_boxes) for row in present)
    if has_boxes and (not is_classifier or any(r.boxes and not r.crops for r in present)):
        written = _write_coco(folder, present, out)
    else:
        written = sum(_write_classes(folder / Path(row.file).name, row, out) for row in present)
    versions = ", ".join(sorted({row.model_version or "unknown" for row in present}))
    (out / _NOTE).write_text(f"{_WARNING}\n\nThe model was {model}, version {versions}.\n", "utf-8")
    return written, len(rows) - written


def _rows(index: Path) -> Iterator[_Row]:
    for number, line in enumerate(index.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                yield _Row.decode(line)
        except Rejected as error:
            raise Rejected(error.code, f"line {number} of {index} is {error.message}") from None


def _picture(path: Path) -> Image.Image | None:
    data = path.read_bytes()
    try:
        return upright_image(data, kind, _MAX_PIXELS) if (kind := picture_format(data)) else None
    except Rejected:
        return None


def _write_coco(folder: Path, rows: list[_Row], out: Path) -> int:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    categories: dict[str, int] = {}
    (out / "images").mkdir()
    for row in rows:
        path = folder / Path(row.file).name
        if row.boxes is None or row.crops or not (picture := _picture(path)):
            continue
        shutil.copyfile(path, out / "images" / path.name)
        width, height = picture.size
        about = row.model_dump(include={"device", "source", "model_version"})
        images.append(
            {"id": len(images) + 1, "file_name": path.name, "width": width, "height": height}
            | about
        )
        for each in row.boxes:
            box = each.box
            size = (box.xmax - box.xmin) * width, (box.ymax - box.ymin) * height
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": len(images),
                    "category_id": categories.setdefault(each.name, len(categories) + 1),
                    "bbox": [round(n, 2) for n in (box.xmin * width, box.ymin * height, *size)],
                    "area": round(size[0] * size[1], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "attributes": {"model_labelled": True, "score": each.score},
                }
            )
    document = {
        "info": {"description": _WARNING},
        "licenses": [],
        "categories": [
            {"id": n, "name": name, "supercategory": ""} for name, n in categories.items()
        ],
        "images": images,
        "annotations": annotations,
    }
    # CVAT finds a data set only by these names.
    (out / "annotations").mkdir()
    (out / "annotations/instances_default.json").write_text(json.dumps(document))
    return len(images)


def _write_classes(path: Path, row: _Row, out: Path) -> bool:
    if row.crops and row.boxes and (picture := _picture(path)):
        for number, each in enumerate(row.boxes, 1):
            box, (width, height) = each.box, picture.size
            left, top = int(box.xmin * width), int(box.ymin * height)
            right, bottom = (
                max(round(box.xmax * width), left + 1),
                max(round(box.ymax * height), top + 1),
            )
            crop = picture.crop((left, top, right, bottom))
            crop.save(_class_folder(out, each.name) / f"{path.stem}-{number}.png")
        return True
    if row.label and not row.has_boxes:
        shutil.copyfile(path, _class_folder(out, row.label) / path.name)
        return True
    return False


def _class_folder(out: Path, label: str) -> Path:
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]', "_", label).encode(errors="replace")[:200]
    folder = out / (name.decode(errors="ignore").strip(". ") or "_")
    folder.mkdir(exist_ok=True)
    return folder
