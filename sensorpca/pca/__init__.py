"""Numerical core: moments, bases, imputation and the incremental `Model`. No I/O or clock."""
