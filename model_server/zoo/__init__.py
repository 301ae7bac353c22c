"""Model sources, their conversion to the canonical ONNX graph, and the model store."""
