"""Finds lasting changes that the model no longer fits."""
