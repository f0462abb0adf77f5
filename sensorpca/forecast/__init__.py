"""Short-term quantile forecasts of channels and virtual detectors."""
