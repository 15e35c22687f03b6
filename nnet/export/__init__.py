"""ONNX models, translated from the graphs that the compiler traces."""
