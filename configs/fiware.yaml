# FIWARE TrafficFlowObserved entities, plain or normalized, alone or in a context broker's
# notification. See docs/payloads.md.
timezone: Europe/Madrid   # of the calendar: set your city's
interval: 5m

mqtt:
  url: mqtt://127.0.0.1:1883   # the broker that your context broker notifies
  subscribe:
    - topic: fiware/#
      payload:
        records: data   # body.data for NGSI-LD notifications
        time: dateObserved
        timezone: UTC
        detector: id
        measures:
          intensity: count
          occupancy: {name: occupancy, unit: fraction}
          averageVehicleSpeed: speed
