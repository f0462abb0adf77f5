"""PCA of a whole table, with missing values, classes and transforms."""
