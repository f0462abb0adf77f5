# Darmstadt, the city's own files: a row a junction and minute, two columns a detector.
# Not checked against the city's documentation: whether a time starts or ends its minute, and -1.
timezone: Europe/Berlin
detectors: {group: '^([^_]+)_'}
day_first: true
time: [Datum, Uhrzeit]
detector: Bezeichnung
values:
  - {pattern: '(.+)Z', measure: count}
  - {pattern: '(.+)B', measure: occupancy}
missing: [-1]
