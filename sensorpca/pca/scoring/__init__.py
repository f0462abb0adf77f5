"""Out-of-sample statistics of a basis: T², SPE and the noise share."""
