"""Training recipes for the defenses that need training. Each produces an ONNX file for the zoo."""
