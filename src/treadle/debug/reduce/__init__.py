"""Shrinks a failing model or loop-IR file to a small one that fails in the same way."""
