"""Exports the models of `scripts/bench real-models` that only their makers have, to a folder."""

import os
import sys
from pathlib import Path

from exporters import timm_models, transformers_models, ultralytics_yolo

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
folder = Path(sys.argv[1])
for name in ("yolov8n", "resnet18"):
    (folder / name).mkdir(parents=True, exist_ok=True)
ultralytics_yolo.export(folder / "yolov8n", "yolov8n", {"dynamic": True})
timm_models.export(folder / "resnet18")
transformers_models.export_classifier(transformers_models.VIT, folder)
