"""The public inference API. It accepts any ONNX classifier, so it sits above `export`."""
