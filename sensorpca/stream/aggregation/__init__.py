"""Readings to rows: snapping, resends, cumulative counters and per-interval aggregation."""
