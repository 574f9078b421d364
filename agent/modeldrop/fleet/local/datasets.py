"""Reads the right answers that `eval` compares with: class folders, YOLO or COCO annotations."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

from modeldrop.fleet.inference.files import PICTURES, files_in, visible
from modeldrop.fleet.release.labels import parse_label_file
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable

Corners = tuple[float, float, float, float]
"""xmin, ymin, xmax, ymax, in fractions of the picture."""
Class = str | int
"""A name, or where the data names none, an index of the model's."""

_MAX_TEXT_BYTES = 1 << 30
_NAME_FILES = ("classes.txt", "obj.names")


class Truth(NamedTuple):
    name: Class
    box: Corners | None = None
    crowd: bool = False
    """A region of many objects. A detection in it counts neither way."""


@dataclass(frozen=True)
class Dataset:
    kind: Literal["classes", "boxes", "unlabelled"]
    files: dict[Path, list[Truth]]
    numbers: dict[Class, int] = field(default_factory=dict)
    """The index that the data gives each class, for a model that has no labels."""
    notes: list[str] = field(default_factory=list)


def read_dataset(path: Path, pictures: Path | None = None, *, keypoints: bool = False) -> Dataset:
    """`pictures` is the folder of a COCO file's pictures. `keypoints`: the model gives poses."""
    if not path.exists():
        raise Rejected(Code.NOT_FOUND, f"there is no file or folder {path}")
    if path.suffix.lower() == ".json" and path.is_file():
        return _coco(path, pictures)
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return _yolo_from_yaml(path, keypoints)
    if not path.is_dir():
        raise _bad(f"{path} is not a folder, a COCO .json or a YOLO .yaml")
    inside = visible(path)
    if coco := [each for each in inside if each.name.lower().endswith(".coco.json")]:
        return _coco(coco[0], pictures)
    if splits := sorted(path.glob("annotations/instances_*.json")):
        if len(splits) > 1:
            raise _bad(f"{path} has several sets of annotations: name one, such as {splits[-1]}")
        return _coco(splits[0], pictures)
    if (path / "data.yaml").is_file():
        return _yolo_from_yaml(path / "data.yaml", keypoints)
    shown = files_in(path / "images" if (path / "images").is_dir() else path, PICTURES)
    if any(_label_file(each).is_file() for each in shown):
        return _yolo(shown, _names_near(path), keypoints)
    folders = {each.name: files_in(each) for each in inside if each.is_dir()}
    files = {file: [Truth(name)] for name, found in folders.items() for file in found}
    loose = [file for file in files_in(path) if file not in files]
    if not files:
        return Dataset("unlabelled", {file: [] for file in loose})
    notes = [f"{len(loose)} file(s) in no class's folder are left out"] if loose else []
    return Dataset("classes", files, notes=notes)


def _coco(path: Path, pictures: Path | None) -> Dataset:
    try:
        document = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise _bad(f"{path.name} is not valid JSON: {error}") from None
    place = "the file"
    try:
        listed = document["categories"]
        names = dict(map(_category, listed))
        images = {str(each["id"]): each for each in document["images"]}
        if len(images) < len(document["images"]) or len(names) < len(listed):
            raise ValueError("two images or two categories have the same id")
        truths: dict[str, list[Truth]] = {key: [] for key in images}
        for number, each in enumerate(document["annotations"], 1):
            place = f"annotation {number}"
            image, name = images[str(each["image_id"])], names[str(each["category_id"])]
            x, y, wide, high = map(float, each["bbox"])
            width, height = float(image["width"]), float(image["height"])
            if (
                not math.isfinite(x + y + wide + high)
                or min(wide, high) < 0
                or min(width, height) < 1
            ):
                raise ValueError("its bbox is not x, y, width and height within a picture")
            box = x / width, y / height, (x + wide) / width, (y + high) / height
            truths[str(each["image_id"])].append(
                Truth(name, box, bool(int(each.get("iscrowd") or 0)))
            )
        # Equal scores rank in the order of the pictures' ids, as they do in pycocotools.
        order = sorted(images, key=lambda key: (len(key), key))
        place, given = "an image", [PureWindowsPath(images[key]["file_name"]) for key in order]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise _bad(f"{path.name} is not COCO annotations: in {place}, {cause}") from None
    here, split = path.parent, path.stem.rpartition("_")[2]
    folders = [here, here / "images", here / "data", here.parent / split]
    folders += [here.parent / "images" / split, here.parent / "images"]
    for folder in [pictures] if pictures else folders:
        for paths in ([folder / p.as_posix() for p in given], [folder / p.name for p in given]):
            if len(set(paths)) == len(paths) and all(each.is_file() for each in paths):
                return Dataset(
                    "boxes", {p: truths[key] for p, key in zip(paths, order, strict=True)}
                )
    folder = pictures or here
    missing = next((p for p in given if not (folder / p.as_posix()).is_file()), None)
    if missing is None:
        raise _bad(f"{path.name} lists a picture twice")
    raise Rejected(
        Code.NOT_FOUND,
        printable(f"{path.name} lists {missing.as_posix()}, which is not in {folder}: ")
        + "name the pictures' folder with --pictures",
    )


def _category(entry: dict[str, Any]) -> tuple[str, str]:
    """COCO's ids need not be a model's indexes, so they cannot stand in for a name."""
    name = entry["name"]
    if type(name) not in (str, int) or not str(name).strip():
        raise ValueError(f"category {entry['id']} has no name")
    return str(entry["id"]), str(name)


def _yolo_from_yaml(path: Path, keypoints: bool) -> Dataset:
    """The pictures under `val`, as Ultralytics takes them."""
    settings = _yaml(path)
    given = settings.get("val")
    places = [given] if isinstance(given, str) else given
    if not places or not isinstance(places, list):
        raise _bad(f"{path.name} has no val, which names the pictures to test on")
    roots = [path.parent / str(settings.get("path") or ""), path.parent]
    pictures = []
    for place in (PureWindowsPath(str(each)).as_posix() for each in places):
        # Roboflow writes ../valid/images for a folder that lies beside the file.
        tried = [root / each for each in (place, place.removeprefix("../")) for root in roots]
        found = next((each for each in tried if each.exists()), None)
        if found is None:
            raise Rejected(
                Code.NOT_FOUND, printable(f"{path.name} names {place}, which is missing")
            )
        if found.is_dir():
            pictures += files_in(found, PICTURES)
        else:
            pictures += [
                found.parent / line.strip() for line in _text(found).splitlines() if line.strip()
            ]
    if not any(_label_file(each).is_file() for each in pictures):
        raise _bad(f"no picture under val in {path.name} has a .txt file of labels")
    return _yolo(pictures, _yaml_names(settings, path), keypoints or "kpt_shape" in settings)


def _yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        # Without types, a class named "no" or "007" stays as it is written.
        settings = yaml.load(_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _bad(f"{path.name} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise _bad(f"{path.name} must hold val and names")
    return settings


def _yaml_names(settings: dict[str, Any], path: Path) -> dict[int, str] | None:
    names = settings.get("names")
    if names is None:
        return None
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    read = {int(i): name for i, name in pairs if str(i).isdecimal() and isinstance(name, str)}
    if isinstance(names, str) or len(read) != len(names):
        raise _bad(f"names in {path.name} must be a list, or map each class's number to its name")
    return read


def _names_near(folder: Path) -> dict[int, str] | None:
    for path in (folder / sub / name for sub in ("", "labels") for name in _NAME_FILES):
        if path.is_file():
            names = parse_label_file(_text(path), path.name).names
            return {index: name for index, name in enumerate(names) if name}
    above = (parent / "data.yaml" for parent in folder.resolve().parents[:2])
    return next((_yaml_names(_yaml(path), path) for path in above if path.is_file()), None)


def _label_file(picture: Path) -> Path:
    """Under `labels` where the picture is under `images`, or else beside it."""
    parts, beside = list(picture.absolute().with_suffix(".txt").parts), picture.with_suffix(".txt")
    if "images" not in parts or beside.is_file():
        return beside
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _yolo(pictures: list[Path], names: dict[int, str] | None, keypoints: bool) -> Dataset:
    labels = {picture: _label_file(picture) for picture in pictures}
    files = {
        picture: list(_yolo_lines(path, names, keypoints)) if path.is_file() else []
        for picture, path in labels.items()
    }
    notes = []
    if bare := sum(not path.is_file() for path in labels.values()):
        notes.append(f"{bare} picture(s) have no .txt file, and count as showing nothing")
    return Dataset("boxes", files, {name: i for i, name in (names or {}).items()}, notes)


def _yolo_lines(path: Path, names: dict[int, str] | None, keypoints: bool) -> Iterator[Truth]:
    """A class, and then a box's centre and size, with or without keypoints, or an outline."""
    for number, line in enumerate(_text(path).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        place = f"line {number} of {path}"
        try:
            index, *values = map(float, line.split())
        except ValueError:
            raise _bad(f"{place} is not numbers with spaces between them: {line:.60}") from None
        if len(values) > 5 and (keypoints or len(values) % 2):
            values = values[:4]
        if len(values) < 4 or len(values) % 2 or index < 0 or index % 1 != 0:
            raise _bad(f"{place} is not a class's number, then x, y, width and height: {line:.60}")
        if not all(-0.01 <= value <= 1.01 for value in values):
            raise _bad(f"{place} has a value outside 0..1: YOLO's boxes are fractions, not pixels")
        if names is not None and index not in names:
            raise _bad(f"{place} has class {index:g}, and the data names no such class")
        if len(values) == 4:
            x, y, width, height = values
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        yield Truth(int(index) if names is None else names[int(index)], box)


def _text(path: Path) -> str:
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise Rejected(Code.TOO_LARGE, f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _bad(f"{path} is not UTF-8: save it as UTF-8")
    return text


def _bad(message: str) -> Rejected:
    return Rejected(Code.BAD_INPUT, printable(message))
