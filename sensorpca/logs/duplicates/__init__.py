"""Readings that share a channel and time: detection, diagnosis and summation."""
