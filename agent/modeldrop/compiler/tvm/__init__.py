"""Compile TFLite and ONNX models into TVM libraries. Only `build` needs TVM to be imported."""
