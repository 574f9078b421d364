"""Ultralytics' ONNX exports, against `YOLO(file).predict` on the same file.

The weights are random, which suffices to compare decoders. Such a network would magnify the
difference between two libraries' resizing, so the pictures come at a size that needs no resizing.
"""

import base64
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from exporters.common import Result, Verdict, box_of, iou, photographs, predict, top_classes

SIZE = 320
_THRESHOLD = 0.25
_DETECTORS = ("yolov8n", "yolov8n-seg", "yolov8n-pose", "yolov8n-obb")
_END_TO_END = ("yolov10n", "yolo26n", "yolo26n-seg", "yolo26n-pose", "yolo26n-obb")
_EXPORTS: list[tuple[str, dict[str, bool]]] = [
    *((name, each) for name in _DETECTORS for each in ({}, {"dynamic": True}, {"nms": True})),
    # This asks for the head that needs no suppression.
    *((name, {"nms": False}) for name in _END_TO_END),
    ("yolo26n", {}),
    ("rtdetr-l", {}),
    ("yolov8n-cls", {}),
    ("yolov8n-cls", {"dynamic": True}),
]


def export(folder: Path, name: str, option: dict[str, bool]) -> tuple[str, Path, Any]:
    """Its title, its file, and Ultralytics' class for it."""
    os.environ |= {
        "YOLO_AUTOINSTALL": "false",
        "YOLO_OFFLINE": "true",
        "YOLO_VERBOSE": "false",
        "YOLO_CONFIG_DIR": str(folder),
    }
    import ultralytics

    ultralytics.settings.update(sync=False)
    kind = ultralytics.RTDETR if name.startswith("rtdetr") else ultralytics.YOLO
    title = " ".join([name, *(f"{key}={value}" for key, value in option.items())])
    path = folder / f"{title.replace(' ', '-').replace('=True', '')}.onnx"
    if not path.exists():
        model = kind(f"{name}.yaml")
        _spread_scores(model.model, _pictures(folder, name))
        shutil.move(_export(model, folder, option), path)
    return title, path, kind


def compare(folder: Path) -> Iterator[Verdict]:
    for name, option in _EXPORTS:
        title, path, kind = export(folder, name, option)
        pictures = _pictures(folder, name)
        options = {"imgsz": SIZE, "conf": _THRESHOLD, "iou": 0.45, "max_det": 300, "rect": False}
        own = kind(path)
        theirs = [own.predict(picture, **options)[0] for picture in pictures]
        ours = predict(path, pictures, "--parameter", "top_k=300")
        if name.endswith("cls"):
            yield top_classes(title, ours, [result.probs.data for result in theirs])
        else:
            yield _same_objects(title, ours, theirs)


def _pictures(folder: Path, model: str) -> list[Path]:
    """RT-DETR stretches a picture and a classifier crops it, where the others pad it."""
    size = (SIZE, SIZE) if model.startswith("rtdetr") else None
    size = (SIZE + 80, SIZE) if model.endswith("cls") else size
    paths = []
    for source in photographs():
        picture = Image.open(source).convert("RGB")
        paths.append(folder / f"{source.stem}.png")
        (ImageOps.fit(picture, size) if size else ImageOps.contain(picture, (SIZE, SIZE))).save(
            paths[-1]
        )
    return paths


def _export(model: Any, folder: Path, option: dict[str, bool]) -> str:
    model.model.pt_path = str(folder / "exporting.pt")
    return model.export(format="onnx", imgsz=SIZE, iou=0.45, **option)


def _spread_scores(network: Any, pictures: list[Path]) -> None:
    """A fresh network gives every candidate the same low score. Fit its batch norms to the
    pictures, and shift its class biases until a few candidates in each pass the threshold."""
    import torch

    torch.manual_seed(0)
    padded = [ImageOps.pad(Image.open(p), (SIZE, SIZE), color=(114,) * 3) for p in pictures]
    batch = torch.tensor(np.stack(padded)).permute(0, 3, 1, 2) / 255
    network.eval()
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d) and module.weight.requires_grad:
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    head = network.model[-1]
    if getattr(head, "reg_max", None) == 1:
        # YOLO26 gives the distances to a box's sides directly, and they must be positive.
        for branch in [*head.cv2, *head.one2one_cv2]:
            branch[-1].bias.data.fill_(6)
    if hasattr(head, "linear"):
        head.linear.weight.data *= 30
    branches = [*getattr(head, "cv3", ()), *getattr(head, "one2one_cv3", ())]
    layers = [branch[-1] for branch in branches] + list(getattr(head, "dec_score_head", ()))

    def shift(layer: Any, _: Any, logits: Any) -> None:
        layer.bias -= logits.flatten().topk(8 * len(pictures)).values[-1] + 1.1

    hooks = [layer.register_forward_hook(shift) for layer in layers]
    with torch.no_grad():
        network(batch)
    for hook in hooks:
        hook.remove()
    network.eval()


def _same_objects(title: str, ours: list[Result], theirs: list[Any]) -> Verdict:
    """Each object that either side is clear of the threshold about must be on the other side."""
    matched, missed, worst = 0, 0, {}
    for result, reference in zip(ours, theirs, strict=True):
        left = list(result["predictions"])
        for wanted in _objects(reference):
            alike = [
                each
                for each in left
                if each["label"] == wanted["label"] and abs(each["score"] - wanted["score"]) < 1e-3
            ]
            found = max(alike, key=lambda each: iou(box_of(each), wanted["box"]), default=None)
            if found is None or iou(box_of(found), wanted["box"]) < 0.98:
                missed += wanted["score"] > _THRESHOLD + 1e-3
                continue
            left.remove(found)
            matched += 1
            for key, apart in _differences(found, wanted):
                worst[key] = max(worst.get(key, 0), apart)
        missed += sum(each["score"] > _THRESHOLD + 1e-3 for each in left)
    more = "".join(f", {key} within {apart:.4f}" for key, apart in worst.items())
    same = matched > 0 == missed and all(apart < 0.002 for apart in worst.values())
    return Verdict(title, same, f"{matched} of {matched + missed} boxes{more}")


def _objects(result: Any) -> Iterator[Result]:
    """In modeldrop's terms: places are fractions of the picture, and lie within it."""
    height, width = result.orig_shape
    found = result.boxes if result.obb is None else result.obb
    for n in range(len(found)):
        box = (found.xyxy[n].numpy() / [width, height, width, height]).clip(0, 1)
        each = {"label": result.names[int(found.cls[n])], "score": float(found.conf[n]), "box": box}
        if result.obb is not None:
            each["corners"] = found.xyxyxyxyn[n].numpy()
        if result.keypoints is not None:
            points = result.keypoints.data[n].numpy() / [width, height, 1]
            each["keypoints"] = points.clip(0, 1)
        if result.masks is not None:
            top, left = (SIZE - height) // 2, (SIZE - width) // 2
            each["mask"] = result.masks.data[n].numpy()[top : top + height, left : left + width] > 0
        if box[2] > box[0] and box[3] > box[1]:
            yield each


def _differences(ours: Result, theirs: Result) -> Iterator[tuple[str, float]]:
    """Places as fractions of the picture, and masks as the share of its pixels that differ."""
    if "keypoints" in theirs:
        points = [[point["x"], point["y"], point["score"]] for point in ours["keypoints"]]
        yield "keypoints", float(np.abs(points - theirs["keypoints"]).max())
    if "corners" in theirs:
        corners = np.array([[point["x"], point["y"]] for point in ours["corners"]])
        apart = np.abs(corners[:, None] - theirs["corners"]).max(axis=2)
        yield "corners", float(apart.min(axis=0).max())
    if "mask" in theirs:
        mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(ours["mask"])))) > 0
        yield "masks", float((mask != theirs["mask"]).mean())
