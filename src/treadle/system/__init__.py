"""Calls to the operating system."""
