"""MQTT and nothing else. It sends back as much of a job as the model's output would take."""

import sys

from benchmarks.mqtt import serve

port, device, answer_bytes = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
serve(port, device, lambda job: job[:answer_bytes])
