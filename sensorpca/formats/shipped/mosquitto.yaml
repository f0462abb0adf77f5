# What mosquitto_sub writes with -v or -F %j. The config's mqtt.subscribe decodes the messages.
# Checked against real captures by versions 2.0.11 and 2.0.20, not against the manual.
capture: true
