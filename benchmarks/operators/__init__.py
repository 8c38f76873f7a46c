"""Single operators, at the shapes that real models have, beside ONNX Runtime."""
