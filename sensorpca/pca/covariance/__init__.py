"""Weighted moments and their eigendecomposition."""
