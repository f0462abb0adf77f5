"""River estimators built on the streaming PCA model."""
