"""Attention without a cache, and what it needs to know of its masks."""
