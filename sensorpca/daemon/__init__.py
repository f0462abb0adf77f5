"""The daemon that processes a live MQTT feed: `sensorpca run`."""
