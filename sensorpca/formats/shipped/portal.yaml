# PORTAL (Portland): raw lanes by 20 seconds, the Highways download, or a table of volumes.
# Checked against PORTAL's page on downloads: its header, and that a time is a start.
# Not checked: the list of status codes, and the unit of speed. That page calls volume "per hour";
# it is read as the count in the row's own period, as in the raw data.
timezone: America/Los_Angeles
day_first: false
time: starttime
detector: detectorid
values: &values
  - {column: volume, measure: count}
  - {column: occupancy, measure: occupancy}
  - {column: speed, measure: speed, unit: mph, missing: [0]}
missing: [-1]
# Disabled or failed. 2 is good, 3 is suspect, and 0 goes with periods in which no vehicle passed.
invalid_if: {status: [1, 4, 5]}
otherwise:
  time: starttime
  detector: detector_id
  values: *values
  missing: [-1]
  otherwise:
    values:
      - {pattern: '\d+', measure: count}
    missing: [-1]
