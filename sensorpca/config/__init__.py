"""The settings of all layers, and how they are loaded."""
