"""Describes an MNN file from its flatbuffer and, where that says too little, by loading it."""

import importlib.util
from collections import Counter
from functools import partial
from pathlib import Path

from modeldrop.compiler.isolation import isolated
from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes import base
from modeldrop.runtimes.flatbuffer import Bytes
from modeldrop.runtimes.mnn_net import Net

_LOAD_TIMEOUT_S = 120.0


def read(path: Path, data: Bytes) -> Report:
    """Raises struct.error or IndexError where the file is anything but a whole MNN model."""
    net = Net(data)
    description = net.interface.description if net.interface else None
    obstacles = net.obstacles
    # A file from MNN's own tools holds no shapes for its outputs.
    if not (description or obstacles) and importlib.util.find_spec("MNN"):
        call = partial(_describe, path.absolute())
        try:
            description = isolated("loading it", Code.BAD_MODEL, _LOAD_TIMEOUT_S, call)
        except Rejected as error:
            obstacles = [error.message]
    return Report(
        path,
        "mnn",
        description,
        {"mnn": tuple(obstacles)},
        operators=dict(Counter(net.operators).most_common()),
        weight_bytes=net.weight_bytes,
        details={"subgraphs": 1 + net.subgraphs},
    )


def _describe(path: Path) -> base.Description:
    return base.load(base.Source("mnn", {"model": str(path)}), 1).describe()
