"""Hugging Face's picture models, exported beside their configs, against their own processors."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from exporters.common import Verdict, box_of, iou, photographs, predict, top_classes

VIT = "google/vit-base-patch16-224"
_CLASSIFIERS = ("microsoft/resnet-50", VIT)
_DETECTOR = "facebook/detr-resnet-50"


def export_classifier(name: str, folder: Path) -> tuple[Any, Path]:
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    return model, _export(name, model, folder, ["logits"], {0: "batch"})


def compare(folder: Path) -> Iterator[Verdict]:
    import torch
    import transformers

    pictures = [Image.open(path).convert("RGB") for path in photographs()]
    for name in _CLASSIFIERS:
        model, export = export_classifier(name, folder)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        with torch.no_grad():
            theirs = model(**processor(pictures, return_tensors="pt")).logits.softmax(1)
        yield top_classes(name, predict(export, photographs()), theirs)

    model = transformers.AutoModelForObjectDetection.from_pretrained(_DETECTOR).eval()
    export = _export(_DETECTOR, model, folder, ["logits", "pred_boxes"], {2: "height", 3: "width"})
    processor = transformers.AutoImageProcessor.from_pretrained(_DETECTOR)
    overlaps, apart = [], 0.0
    for picture, ours in zip(pictures, predict(export, photographs()), strict=True):
        with torch.no_grad():
            outputs = model(**processor(picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, threshold=0.6)
        for score, label, box in zip(found["scores"], found["labels"], found["boxes"], strict=True):
            label = model.config.id2label[int(label)]
            overlap, our_score = max(
                (
                    (iou(box_of(each), box.clamp(0, 1).tolist()), each["score"])
                    for each in ours["predictions"]
                    if each["label"] == label
                ),
                default=(0, 0),
            )
            overlaps.append(overlap)
            apart = max(apart, abs(our_score - float(score)))
    detail = f"{len(overlaps)} boxes, IoU {min(overlaps):.3f} or more, scores within {apart:.4f}"
    yield Verdict(_DETECTOR, min(overlaps) > 0.95 and apart < 0.05, detail)


def _export(name: str, model: Any, folder: Path, outputs: list[str], axes: dict[int, str]) -> Path:
    """A folder as Optimum writes one, with the hub's own configs."""
    import torch
    from huggingface_hub import hf_hub_download

    class Outputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixel_values: Any) -> Any:
            result = self.model(pixel_values)
            return tuple(result[output] for output in outputs)

    export = folder / name.partition("/")[2]
    if not (export / "model.onnx").exists():
        export.mkdir(exist_ok=True)
        for config in ("config.json", "preprocessor_config.json"):
            shutil.copy(hf_hub_download(name, config), export)
        torch.onnx.export(
            Outputs().eval(),
            (torch.zeros(1, 3, 224, 224),),
            export / "model.onnx",
            input_names=["pixel_values"],
            output_names=outputs,
            dynamic_axes={"pixel_values": axes},
            dynamo=False,
        )
    return export
