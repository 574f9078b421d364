"""Detector heads: each module reads one layout of outputs. To add one, name it in the recipe's
`HeadName` and in `HEADS`."""

from collections.abc import Mapping

from modeldrop.protocol.recipe import HeadName
from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.base import Task
from modeldrop.worker.tasks.heads.base import Head
from modeldrop.worker.tasks.heads.boxes import Boxes
from modeldrop.worker.tasks.heads.detr import Detr
from modeldrop.worker.tasks.heads.end2end import EndToEnd
from modeldrop.worker.tasks.heads.fomo import Fomo
from modeldrop.worker.tasks.heads.rtdetr import RtDetr
from modeldrop.worker.tasks.heads.ssd import Ssd, has_ssd_head
from modeldrop.worker.tasks.heads.yolo_obb import YoloObb
from modeldrop.worker.tasks.heads.yolo_pose import YoloPose
from modeldrop.worker.tasks.heads.yolo_seg import YoloSeg
from modeldrop.worker.tasks.heads.yolov5 import YoloV5
from modeldrop.worker.tasks.heads.yolov8 import YoloV8, YoloV8Rows
from modeldrop.worker.tasks.heads.yolox import YoloX

HEADS: dict[HeadName, type[Head]] = {
    "ssd": Ssd,
    "yolov5": YoloV5,
    "yolov8": YoloV8,
    "yolov8-rows": YoloV8Rows,
    "end2end": EndToEnd,
    "yolo-pose": YoloPose,
    "yolo-seg": YoloSeg,
    "yolo-obb": YoloObb,
    "yolox": YoloX,
    "detr": Detr,
    "rtdetr": RtDetr,
    "boxes": Boxes,
    "fomo": Fomo,
}


def default_head(task: Task, outputs: Mapping[str, Array]) -> HeadName:
    """For a recipe that names no head. Stored releases rely on this rule, so it cannot change."""
    if has_ssd_head(outputs):
        return "ssd"
    shape = outputs[task.output().name].shape
    if len(shape) != 3:
        return "yolov8"  # Which then says what is wrong with the shape.
    count = task.class_count
    # YOLOv5 has a row for each candidate, and YOLOv8 a column.
    by_rows = shape[1] >= shape[2]
    if count and (shape[2] == count + 5) != (shape[1] == count + 4):
        by_rows = shape[2] == count + 5
    return "yolov5" if by_rows else "yolov8"
