"""The plain script: a tensor's bytes in, a tensor's bytes out."""

import sys

from benchmarks.mqtt import serve
from benchmarks.rivals.interpreter import Model

port, device, runtime, path = sys.argv[1:]
model = Model(runtime, path)
serve(int(port), device, lambda job: model.infer(model.read(job)).tobytes())
