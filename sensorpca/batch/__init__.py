"""The `replay` and `fit` pipelines for recorded logs, in one process or on a cluster."""
