"""Both sides of `[then]`: choosing the boxes to hand on, and answering another model's boxes."""

import io
import math
from collections.abc import Sequence
from typing import Any

from modeldrop.protocol.chains import refuse_cycle
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Then
from modeldrop.worker import ipc, tensors
from modeldrop.worker.decode.frame import Frame
from modeldrop.worker.decode.image import picture_format, upright_image
from modeldrop.worker.decode.request import DecodedRequest
from modeldrop.worker.pipeline import Pipeline
from modeldrop.worker.tasks.base import Labels, Prediction
from modeldrop.worker.tasks.detection import Detection
from modeldrop.worker.tensors import bad_input, shown


class BoxChooser:
    def __init__(self, then: Then, load: ipc.Load, labels: Labels, pipeline: Pipeline) -> None:
        refuse_cycle(load["model_name"], then.model, lambda _: None)
        by_code = pipeline.code and pipeline.code.interprets
        if not (by_code or isinstance(pipeline.task, Detection)):
            raise Rejected(Code.BAD_RECIPE, "[then] needs boxes, and this release gives none")
        known = {label.casefold() for label in labels or () if label}
        for label in () if by_code else then.labels or ():
            if label.casefold() not in known and not label.isdecimal():
                what = "a label" if "cipher_key" in load else shown(label)
                raise Rejected(
                    Code.BAD_RECIPE, f"then.labels has {what}, which is not among the labels"
                )
        self._model, self._max_crops = then.model or "", then.max_crops
        self._wanted = then.labels and {label.casefold() for label in then.labels}
        self._max_picture_bytes = load["limits"]["max_result_bytes"] // 2

    def choose(
        self, job: DecodedRequest, payload: bytes, predictions: list[Prediction]
    ) -> tuple[ipc.Crops | None, bytes]:
        """The boxes to hand on, and the picture if the job wrapped it. The rest get an error."""
        picture, positions = job.payload or b"", list[int]()
        unwrapped = b"" if picture is payload else picture
        for position, each in enumerate(predictions):
            names = {str(each["label"]).casefold(), str(each["index"])}
            if "box" not in each or (self._wanted and not self._wanted & names):
                continue
            if not (job.from_file and picture_format(picture)):
                code, why = Code.BAD_INPUT, "a box can be cut only from a job that is a picture"
            elif len(unwrapped) > self._max_picture_bytes:
                code, why = Code.TOO_LARGE, "a picture of this size must be sent as its own bytes"
            elif len(positions) == self._max_crops:
                code, why = Code.TOO_LARGE, f"then.max_crops is {self._max_crops}"
            else:
                positions.append(position)
                continue
            each["then"] = {"model_name": self._model, "code": code.value, "error": why}
        if not positions:
            return None, b""
        return ipc.Crops(self._model, positions, len(unwrapped)), unwrapped


def answer_crops(
    pipeline: Pipeline, job: DecodedRequest, boxes: Sequence[ipc.Box], max_pixels: int
) -> dict[str, Any]:
    """Like a batch's answer: `item` is a prediction's crop, and `crops` has the rest of each."""
    from PIL import Image

    data, decoder, infer_s = job.payload or b"", pipeline.decoder, 0.0
    kind = picture_format(data)
    if kind is None:
        raise bad_input("a box can be cut only from a job that is a picture")
    image = (
        Frame(data, "RGB", max_pixels) if kind == "Y4M" else upright_image(data, kind, max_pixels)
    )
    answer: dict[str, Any] = {"predictions": [], "crops": []}
    for item, box in enumerate(boxes):
        (left, right), (top, bottom) = _span(box[::2], image.width), _span(box[1::2], image.height)
        size, part = (right - left, bottom - top), (left, top, right, bottom)
        if isinstance(image, Frame):
            crop = image.resize(size, Image.Resampling.BILINEAR, part)
        else:
            crop = image.crop(part)
        one = DecodedRequest()
        if pipeline.code:
            # The user's code may read the job's file.
            crop.save(file := io.BytesIO(), "BMP")
            decoder.decode(one, file.getvalue(), None)
        else:
            one.options, one.from_file = decoder.defaults, True
            pixels, one.placement = decoder.picture.from_image(crop)
            spec = one.options.signature.inputs[0]
            one.inputs = {spec.name: tensors.fit(pixels, spec)}
        fields, infer_s = pipeline.run(one)[1], infer_s + pipeline.infer_s
        if fields is None:
            raise bad_input("this release gives no predictions: push it with --labels or --recipe")
        across = left / image.width, size[0] / image.width
        down = top / image.height, size[1] / image.height
        for each in fields.pop("predictions"):
            answer["predictions"].append(_in_picture(each, across, down) | {"item": item})
        answer["crops"].append(fields)
        if "embedding" in fields:
            answer.setdefault("embeddings", []).append(fields["embedding"])  # for a shadow
    pipeline.infer_s = infer_s
    return answer


def _span(ends: Sequence[float], size: int) -> tuple[int, int]:
    """The pixels that a box touches, and at least one."""
    start = min(max(math.floor(ends[0] * size + 0.1), 0), size - 1)
    return start, min(max(math.ceil(ends[1] * size - 0.1), start + 1), size)


def _in_picture(
    prediction: Prediction, across: Sequence[float], down: Sequence[float]
) -> Prediction:
    """From fractions of the crop to fractions of the picture."""

    def moved(place: dict[str, Any]) -> dict[str, Any]:
        axes = {key: {"x": across, "y": down}.get(key[0]) for key in place}
        return place | {k: round(a[0] + a[1] * place[k], 5) for k, a in axes.items() if a}

    for key in prediction.keys() & {"box", "point"}:
        prediction[key] = moved(prediction[key])
    for key in prediction.keys() & {"keypoints", "corners"}:
        prediction[key] = list(map(moved, prediction[key]))
    return prediction
