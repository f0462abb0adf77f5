# Counts from an OGC SensorThings server, a datastream a detector. See docs/payloads.md.
timezone: Europe/Berlin
interval: 15m
wait_for_late: 20m   # Hamburg publishes a count some ten minutes after its interval ends

mqtt:
  # Hamburg's public feed is mqtt://iot.hamburg.de:1883. Results are published to this broker
  # too, so bridge the datastreams that hold counts from there into one of your own, which should
  # have queue_qos0_messages (see deploy/mosquitto.conf) in case they come at QoS 0.
  url: mqtt://127.0.0.1:1883
  subscribe:
    # For a server that takes no wildcards, list each: v1.1/Datastreams({detector=13})/Observations
    - topic: v1.1/Datastreams({detector})/Observations
      payload:
        time: phenomenonTime
        measures: {result: count}
