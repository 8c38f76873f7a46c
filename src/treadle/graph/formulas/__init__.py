"""Operators that are spelled in several of `graph.ops`, and that more than one front end has."""
