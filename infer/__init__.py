"""An ONNX file and images in, predictions out. Never imports torch."""
