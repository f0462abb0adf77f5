"""Batch analyses of tables and of stored results."""
