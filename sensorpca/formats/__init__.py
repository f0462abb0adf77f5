"""Parsing rules for message payloads and log tables. No I/O and no clock access."""
