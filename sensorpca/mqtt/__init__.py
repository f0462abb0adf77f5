"""MQTT connections, broker limits, and publishing."""
