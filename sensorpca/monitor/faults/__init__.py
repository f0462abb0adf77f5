"""Finds broken detectors, hour by hour."""
