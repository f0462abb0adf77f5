"""Alerts and daily digests, sent through Apprise."""
