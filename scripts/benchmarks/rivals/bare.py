"""Inference and nothing else, in a tight loop."""

import sys
from pathlib import Path

from benchmarks.rivals.interpreter import Model
from benchmarks.timing import time_on_request

runtime, path, threads, input_file = sys.argv[1:]
model = Model(runtime, path, int(threads))
tensor = model.read(Path(input_file).read_bytes())
time_on_request(lambda: model.infer(tensor))
