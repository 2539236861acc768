"""Export of the streaming step to ONNX."""
