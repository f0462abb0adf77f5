"""Decoding of MQTT messages and JSON records, and their routing to areas."""
