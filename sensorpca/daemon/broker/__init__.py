"""The daemon's side of MQTT: reconnection, session ownership and publishing the outbox."""
