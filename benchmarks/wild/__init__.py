"""ONNX files of architectures that Treadle was not built on: whether they run, and how fast."""
