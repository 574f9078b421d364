"""Round trips to MLServer over gRPC. As on MQTT, the job is encoded once and no reply is parsed."""

import json
import sys
import time
from pathlib import Path

import grpc
from mlserver.grpc.dataplane_pb2 import ModelInferRequest

from benchmarks.timing import time_on_request

address, model, tensor, input_file = sys.argv[1:]
job = ModelInferRequest(
    model_name=model,
    inputs=[json.loads(tensor)],
    raw_input_contents=[Path(input_file).read_bytes()],
).SerializeToString()
options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
infer = grpc.insecure_channel(address, options).unary_unary(
    "/inference.GRPCInferenceService/ModelInfer"
)
# The server listens before it has loaded the model.
deadline = time.monotonic() + 60
while True:
    try:
        infer(job)
        break
    except grpc.RpcError:
        if time.monotonic() > deadline:
            raise
        time.sleep(0.1)
time_on_request(lambda: infer(job))
