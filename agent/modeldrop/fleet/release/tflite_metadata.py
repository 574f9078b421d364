"""What a TFLite file says about its own use: labels, normalisation, and how its graph ends.

The numbers are fields of TFLite's schema and of its metadata schema.
"""

import mmap
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from flatbuffers import flexbuffers

from modeldrop.fleet.release.labels import MAX_LABEL_BYTES
from modeldrop.runtimes.flatbuffer import Table

_UINT8 = 3
_NORMALIZATION = 1
_LABEL_FILES = (2, 3)  # TENSOR_AXIS_LABELS, TENSOR_VALUE_LABELS
_RESHAPING = (6, 22, 43, 114)  # DEQUANTIZE, RESHAPE, SQUEEZE, QUANTIZE
# LOGISTIC and SOFTMAX give probabilities; CONV_2D, FULLY_CONNECTED and LOG_SOFTMAX do not.
_ACTIVATION_AFTER = {14: "none", 25: "none", 3: "softmax", 9: "softmax", 50: "softmax"}


@dataclass
class Embedded:
    label_file: tuple[str, bytes] | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    activation: str | None = None
    """What turns the only output into probabilities, where the graph shows it."""
    classes: int | None = None
    """Of an SSD, whose outputs do not show it."""
    output_shapes: tuple[tuple[int, ...], ...] = ()
    damaged: bool = False


def read_embedded(model: Path) -> Embedded:
    """Empty for any other kind of file. Whether the model itself is sound is the runtime's say."""
    embedded = Embedded()
    with model.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            return embedded
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                root = Table.root(data)
                _read_graph(root, embedded)
                _read_metadata(root, model, embedded)
            except (
                struct.error,
                zlib.error,
                zipfile.BadZipFile,
                LookupError,
                ValueError,
                TypeError,
                RuntimeError,
                EOFError,
                OSError,
            ):
                embedded.damaged = True
    return embedded


def _read_graph(root: Table, embedded: Embedded) -> None:
    graph, codes = root.tables(2)[0], root.tables(1)
    tensors, outputs = graph.tables(0), graph.numbers(2, "i")
    embedded.output_shapes = tuple(tensors[index].numbers(0, "i") for index in outputs)
    wanted = outputs[0] if len(outputs) == 1 else None
    for operator in reversed(graph.tables(3)):
        code = codes[operator.number(0, "I")]
        if code.text(1) == "TFLite_Detection_PostProcess":
            embedded.classes = int(flexbuffers.Loads(operator.blob(5))["num_classes"])
        if wanted in operator.numbers(2, "i"):
            builtin = max(code.number(0, "b"), code.number(3, "i"))
            wanted = operator.numbers(1, "i")[0] if builtin in _RESHAPING else None
            embedded.activation = _ACTIVATION_AFTER.get(builtin)


def _distance_from_english(file: Table) -> int:
    """A model may have labels in several languages, and ids such as /m/0bt9lr with no locale."""
    name, locale = file.text(0).lower(), file.text(3).lower()
    if re.match(r"en(\b|_)", locale) or (not locale and re.search(r"(\b|_)en(\b|_)", name)):
        return 0
    return 2 if locale else 1


def _read_metadata(root: Table, model: Path, embedded: Embedded) -> None:
    entry = next((entry for entry in root.tables(6) if entry.text(0) == "TFLITE_METADATA"), None)
    if entry is None:
        return
    graph = root.tables(2)[0]
    described = Table.root(root.tables(4)[entry.number(1, "I")].blob(0)).tables(3)[0]
    inputs = [graph.tables(0)[index] for index in graph.numbers(1, "i")]
    # Pixels go into a uint8 input unchanged: its normalisation only restates its quantisation.
    if (
        len(inputs) == 1
        and inputs[0].number(1, "b") != _UINT8
        and len(inputs[0].numbers(0, "i")) == 4
    ):
        for unit in (unit for tensor in described.tables(2) for unit in tensor.tables(4)):
            if unit.number(0, "B") == _NORMALIZATION and (options := unit.table(1)):
                embedded.mean, embedded.std = options.numbers(0, "f"), options.numbers(1, "f")
    files = (file for tensor in described.tables(3) for file in tensor.tables(6))
    labelled = [file for file in files if file.number(2, "b") in _LABEL_FILES]
    if labelled:
        name = min(labelled, key=_distance_from_english).text(0)
        # The files that the metadata names are a zip archive, appended to the model.
        with zipfile.ZipFile(model) as archive, archive.open(name) as labels:
            embedded.label_file = name, labels.read(MAX_LABEL_BYTES + 1)
