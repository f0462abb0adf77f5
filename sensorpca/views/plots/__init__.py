"""Plotly figures as plain dicts: shared builders, and one module for each kind of plot."""
