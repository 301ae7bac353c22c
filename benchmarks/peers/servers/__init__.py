"""Baseline model servers, each in its own environment. Arguments: an ONNX file, a gRPC port and an HTTP port."""
