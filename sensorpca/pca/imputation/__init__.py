"""Conditional-mean imputation of missing values, its compiled kernels, and EM."""
