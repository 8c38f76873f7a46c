"""The small tools that programs for TVM import from its `contrib`."""
