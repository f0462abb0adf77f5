"""From cells and messages to batches of readings."""
