"""The usual loop for a camera: OpenCV and LiteRT, from RTSP to an SSD's boxes on MQTT.

With `read` it takes every frame, as OpenCV's tutorials do. With `grab` it converts only those
that it runs.
"""

import json
import sys
import time
from pathlib import Path

import cv2
from ai_edge_litert.interpreter import Interpreter

from benchmarks.mqtt import QuickClient

port, topic, url, path, label_file, fps, call = sys.argv[1:]
labels = Path(label_file).read_text().splitlines()[1:]
model = Interpreter(model_path=path)
model.allocate_tensors()
tensor, outputs = model.get_input_details()[0], model.get_output_details()
_, height, width, _ = map(int, tensor["shape"])
client, camera = QuickClient(int(port)), cv2.VideoCapture(url, cv2.CAP_FFMPEG)
client.loop_start()
every, count = round(camera.get(cv2.CAP_PROP_FPS) / float(fps)), 0

while True:
    ok, frame = camera.read() if call == "read" else (camera.grab(), None)
    if not ok:
        sys.exit("the stream ended")
    if (count := count + 1) % every:
        continue
    small = cv2.resize(camera.retrieve()[1] if frame is None else frame, (width, height))
    model.set_tensor(tensor["index"], cv2.cvtColor(small, cv2.COLOR_BGR2RGB)[None])
    model.invoke()
    boxes, classes, scores = (model.get_tensor(output["index"])[0] for output in outputs[:3])
    predictions = [
        {"label": labels[int(index)], "score": float(score), "box": box.tolist()}
        for box, index, score in zip(boxes, classes, scores, strict=True)
        if score >= 0.5
    ]
    client.publish(topic, json.dumps({"time": time.time(), "predictions": predictions}))
