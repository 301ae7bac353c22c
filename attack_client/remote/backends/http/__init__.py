"""Models behind HTTP: KServe v2 REST, TensorFlow Serving, and JSON APIs that a TOML file describes."""
