"""Inference of a table's header row and column roles."""
