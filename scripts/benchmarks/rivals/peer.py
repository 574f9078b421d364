"""One inference after another on any runtime. The first one's outputs are saved."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import time_on_request

Infer = Callable[[], list[Any]]


def on_openvino(path: str, threads: int, tensor: Any) -> Infer:
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("importing OpenVINO would start its telemetry: uninstall that")
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        # Two CPUs may be one core's two threads, which the other runtimes use too.
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: list(request.infer([tensor], share_inputs=True, share_outputs=True).values())


def on_ncnn(path: str, threads: int, tensor: Any) -> Infer:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    if net.load_param(path) or net.load_model(path.removesuffix("param") + "bin"):
        raise SystemExit("ncnn cannot load the model")
    (name,), results = net.input_names(), net.output_names()

    def infer() -> list[Any]:
        with net.create_extractor() as extractor:
            extractor.input(name, ncnn.Mat(tensor[0]).clone())
            return [np.array(extractor.extract(result)[1]) for result in results]

    return infer


def on_modeldrop(runtime: str, path: str, threads: int, tensor: Any) -> Infer:
    from modeldrop.runtimes import base

    model = base.load(base.Source(runtime, {"model": path}), threads)
    signature = model.describe().signatures[0]
    inputs = {signature.inputs[0].name: tensor}
    return lambda: list(model.infer(inputs, signature.name).values())


# Some runtimes print to the standard output, where the timings go.
sys.stdout = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
runtime, path, threads, input_file, output_file = sys.argv[1:]
arguments = path, int(threads), np.load(input_file)
peer = {"openvino": on_openvino, "ncnn": on_ncnn}.get(runtime)
infer = peer(*arguments) if peer else on_modeldrop(runtime, *arguments)
np.savez(output_file, *infer())
time_on_request(infer, warm_up_calls=0, least_calls=1)
