"""What computes a network: ONNX Runtime, and torch with its CUDA graphs and its compiler."""
