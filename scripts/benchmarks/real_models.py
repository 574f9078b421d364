"""The real speed set: models as their makers export them, each with a photograph or a sound."""

import contextlib
import os
import subprocess
import wave
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.environments import python_for
from benchmarks.rig import SCRIPTS, Rig
from benchmarks.specimens import apart

_CONVERT_TIMEOUT_S = 600


@dataclass(frozen=True)
class RealModel:
    name: str
    file: str
    """Relative to the corpus or, if `is_exported`, to the folder of the speed set."""
    is_quantised: bool = False
    is_exported: bool = False
    shape: tuple[int, ...] = ()
    pixels: tuple[float, float] = (0, 1)
    """What black and white become in a float input."""
    is_ranked: bool = False
    """Its outputs list detections. Weak ones change places with any rounding."""


def _quantised(folder: str, name: str, is_ranked: bool = False) -> RealModel:
    return RealModel(name, f"{folder}/{name}.tflite", is_quantised=True, is_ranked=is_ranked)


MODELS = (
    RealModel("resnet18", "resnet18/resnet18.onnx", is_exported=True, pixels=(-2, 2.4)),
    RealModel("yolov8n", "yolov8n/yolov8n-dynamic.onnx", is_exported=True, shape=(1, 3, 320, 320)),
    RealModel("yolox_nano", "../exports/yolox_nano.onnx", pixels=(0, 255)),
    RealModel("vit", "vit-base-patch16-224/model.onnx", is_exported=True, pixels=(-1, 1)),
    _quantised("../exports", "yolov8n_int8"),
    _quantised("../exports", "yolov8n_full_integer_quant"),
    _quantised("../exports", "yolo26n_int8", is_ranked=True),
    _quantised("../exports", "yamnet"),
    _quantised("models", "mobilenet_v2_1.0_224_quant"),
    _quantised("models", "tf2_mobilenet_v2_1.0_224_ptq"),
    _quantised("models", "ssd_mobilenet_v1_coco_uint8", is_ranked=True),
)


def locate(rig: Rig, model: RealModel) -> Path:
    if not model.is_exported:
        return rig.corpus_file(model.file)
    folder = rig.options.speed_set
    if not (folder / model.file).exists():
        rig.report.note(f"Exporting the ONNX models to {folder}, where they are kept.")
        command = [python_for("exporters"), "-m", "exporters.speed_set", folder]
        environment = os.environ | {"CORPUS_DIR": str(rig.options.corpus)}
        if subprocess.run(command, cwd=SCRIPTS, env=environment).returncode:
            raise SystemExit(f"cannot export {model.name}")
    return folder / model.file


def prepare(model: RealModel, path: Path, exports: Path, folder: Path) -> Path:
    """Writes input.npy, and returns the model as one file with fixed sizes, for all runtimes."""
    import numpy as np
    from PIL import Image, ImageOps

    from modeldrop.compiler import shapes, sources
    from modeldrop.runtimes.base import DTYPES

    report = sources.open_model(path, folder)[0]
    (spec,) = shapes.inputs_of(report)
    shape, dtype = model.shape or tuple(map(abs, spec.shape)), DTYPES[spec.datatype]
    if len(shape) == 2:
        with wave.open(str(exports / "speech_after_silence.wav")) as sound:
            sound.setpos(2 * sound.getframerate())
            values = np.frombuffer(sound.readframes(shape[1]), "<i2") / 2**15
    else:
        is_planar = shape[1] == 3
        height, width = shape[2:] if is_planar else shape[1:3]
        pixels = np.asarray(ImageOps.fit(Image.open(exports / "pets.jpg"), (width, height)))
        ends = model.pixels if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.interp(pixels.transpose(2, 0, 1) if is_planar else pixels, (0, 255), ends)
    np.save(folder / "input.npy", values.reshape(shape).astype(dtype))
    return shapes.fix(report, {"": shape}, folder).path


def for_peers(source: Path, folder: Path) -> dict[str, Path]:
    """Converted once, and kept in `folder`. A file is absent if its converter failed."""
    is_onnx = source.suffix == ".onnx"
    if not folder.exists():
        (draft := folder.with_name(f"{folder.name}.draft")).mkdir(parents=True, exist_ok=True)
        apart(_to_mnn, source, draft / "model.mnn")
        if is_onnx:
            _to_ncnn(source, draft)
        draft.rename(folder)
    return {"mnn": folder / "model.mnn"} | (
        {"ncnn": folder / "model.ncnn.param"} if is_onnx else {}
    )


def _to_mnn(source: Path, out: Path) -> None:
    """Without `compile`'s check, which is stricter than a peer needs."""
    from modeldrop.compiler import converters, inspection, isolation
    from modeldrop.protocol.errors import Code, Rejected

    call = partial(converters.to_mnn, source, inspection.inspect(source), out)
    with contextlib.suppress(Rejected):
        isolation.isolated("MNN's converter", Code.COMPILE_FAILED, _CONVERT_TIMEOUT_S, call)


def _to_ncnn(source: Path, folder: Path) -> None:
    (folder / "model.onnx").unlink(missing_ok=True)
    (folder / "model.onnx").symlink_to(source)
    # Its Python wrapper would import PyTorch.
    (program,) = python_for("peers").parents[1].glob("lib/*/site-packages/pnnx/pnnx")
    command = [program, "model.onnx", "fp16=0"]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=_CONVERT_TIMEOUT_S)
    for path in folder.iterdir():
        if not path.name.startswith(("model.ncnn.", "model.mnn")):
            path.unlink()


def distance(model: RealModel, reference: Path, answer: Path) -> float:
    """The worst output's distance from the reference, as a share of its size."""
    import numpy as np

    def between(ours: np.ndarray, theirs: np.ndarray) -> float:
        pair = [each.reshape(ours.shape).astype(float) for each in (ours, theirs)]
        wanted, got = (each[0, 0] if model.is_ranked and each.ndim > 1 else each for each in pair)
        # A quantised tensor's zero is its commonest value.
        zero = np.median(wanted) if ours.dtype.kind in "iu" else 0
        return float(np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted - zero), 1e-9))

    # Not every runtime keeps the outputs' names or order.
    found = list(np.load(answer).values())
    return max(
        min((between(ours, theirs) for theirs in found if theirs.size == ours.size), default=np.inf)
        for ours in np.load(reference).values()
    )
