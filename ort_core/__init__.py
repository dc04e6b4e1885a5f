"""An ONNX inference runtime with onnxruntime's Python API."""
