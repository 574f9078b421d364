"""Ultralytics' own `predict`, from a file to its boxes. It first prints what it finds."""

import json
import os
import sys
from pathlib import Path

from benchmarks.timing import time_on_request

path, picture, threads = sys.argv[1:]
os.environ |= {
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    "YOLO_VERBOSE": "false",
    "YOLO_CONFIG_DIR": str(Path.cwd()),
}

import torch  # noqa: E402
import ultralytics  # noqa: E402
from ultralytics.nn.backends import litert  # noqa: E402

ultralytics.settings.update(sync=False)
# It has no option for LiteRT's threads.
litert.NUM_THREADS = int(threads)
model = ultralytics.YOLO(path, task="detect")
(found,) = model.predict(picture, iou=0.45, verbose=False)
torch.set_num_threads(int(threads))
sure = found.boxes.cls[found.boxes.conf > 0.5].tolist()
print(json.dumps([found.names[int(index)] for index in sure]), flush=True)
time_on_request(lambda: model.predict(picture, iou=0.45, verbose=False))
