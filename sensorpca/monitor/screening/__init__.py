"""Finds the values that are excluded at once, row by row."""
