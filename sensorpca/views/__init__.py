"""Figures and HTML pages of a store, for the dashboard, the single-file report and notebooks."""
