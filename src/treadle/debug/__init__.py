"""Checks compiled code against a reference, and finds and shrinks what goes wrong."""
