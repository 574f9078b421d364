"""A compiled variant's inference and nothing else, in a tight loop."""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import time_on_request
from modeldrop.runtimes import base

# MNN prints to the standard output, where the timings go.
sys.stdout = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
runtime, path, threads, input_file = sys.argv[1:]
model = base.load(base.Source(runtime, {"model": path}), int(threads))
signature = model.describe().signatures[0]
(spec,) = signature.inputs
tensor = np.frombuffer(Path(input_file).read_bytes(), base.DTYPES[spec.datatype])
inputs = {spec.name: tensor.reshape(np.abs(spec.shape))}
time_on_request(lambda: model.infer(inputs, signature.name))
