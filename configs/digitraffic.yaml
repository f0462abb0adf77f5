# Fintraffic's traffic measurement stations (Digitraffic, CC BY 4.0). See docs/payloads.md.
timezone: Europe/Helsinki
interval: 5m
wait_for_late: 3m

mqtt:
  # The public feed is wss://tie.digitraffic.fi:443/mqtt, at QoS 0. Results are published to the
  # broker named here, so it must be your own. Mosquitto's bridges do not speak WebSockets: copy
  # tms-v2/# into it with a client that does, such as a Node-RED flow, and republish at QoS 1.
  url: mqtt://127.0.0.1:1883
  subscribe:
    - topic: tms-v2/{detector}/{measure}
      payload:
        # Sliding five-minute figures for each direction; flow is in vehicles an hour.
        measures:
          5116: {name: flow, suffix: _1}
          5119: {name: flow, suffix: _2}
          5122: {name: speed, suffix: _1}
          5125: {name: speed, suffix: _2}

detectors: {group: '^(\d+)_'}
