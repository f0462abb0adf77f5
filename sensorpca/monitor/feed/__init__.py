"""Finds faults of the whole feed."""
