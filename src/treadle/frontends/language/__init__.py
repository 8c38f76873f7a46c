"""Language models: GGUF files and Transformers folders, as one kind of decoder.

Each reader gives a `Checkpoint`, whose tensors have GGUF's names, and `decoder` builds its graph.
"""
