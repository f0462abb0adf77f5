"""Similarity search and reconstruction from computed virtual detectors."""
