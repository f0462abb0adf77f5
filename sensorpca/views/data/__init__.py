"""Read-only views of a store: an area in a period, its incidents and its time axis."""
