"""Telling drift, broken detectors, unusual traffic and a dead feed apart. No I/O, no clock."""
