"""Describes an MNN file from its flatbuffer."""

from collections import Counter
from pathlib import Path

from modeldrop.compiler.report import Report
from modeldrop.runtimes.flatbuffer import Bytes
from modeldrop.runtimes.mnn_net import Net


def read(path: Path, data: Bytes) -> Report:
    """Raises struct.error or IndexError where the file is anything but a whole MNN model."""
    net = Net(data)
    return Report(
        path,
        "mnn",
        net.interface.description if net.interface else None,
        {"mnn": tuple(net.obstacles)},
        operators=dict(Counter(net.operators).most_common()),
        weight_bytes=net.weight_bytes,
        details={"subgraphs": 1 + net.subgraphs},
    )
