"""timm's ResNet-18 through `torch.onnx.export` with its defaults, against timm's own transform.

The export's weights lie in a `.data` file, and the hub's config.json holds its `pretrained_cfg`.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from exporters.common import Verdict, photographs, predict, top_classes

_NAME = "timm/resnet18.a1_in1k"


def export(folder: Path) -> Any:
    """Writes resnet18.onnx, and returns the network."""
    import timm
    import torch
    from huggingface_hub import hf_hub_download

    model = timm.create_model(f"hf-hub:{_NAME}", pretrained=True).eval()
    if not (folder / "resnet18.onnx").exists():
        shutil.copy(hf_hub_download(_NAME, "config.json"), folder)
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(model, example, folder / "resnet18.onnx", verbose=False)
    return model


def compare(folder: Path) -> Iterator[Verdict]:
    import timm
    import torch

    model = export(folder)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        theirs = [
            model(transform(Image.open(path).convert("RGB"))[None])[0].softmax(0)
            for path in photographs()
        ]
    yield top_classes(_NAME, predict(folder, photographs()), theirs)
