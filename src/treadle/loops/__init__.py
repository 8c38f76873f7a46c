"""Passes over loop IR that any source of it may use."""
