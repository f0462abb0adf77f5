# SCATS volumes from VicRoads: a row a day and approach or detector, a column a quarter of an hour.
# The publisher's data dictionary was seen only as others quote it: the download's header, and that
# V00 is 00:00 to 00:15. Not checked: the list of negative fault codes, and daylight saving. The
# dictionary is said to name standard time, but the data of October 2006 follow the clock.
timezone: Australia/Melbourne
detectors: {group: '^([^_]+)_'}
time: Date
day_first: true
detector: [SCATS Number, VR Internal Loc]
slots: 96
values: &values
  - {pattern: 'V\d\d', measure: count}
otherwise:
  time: QT_INTERVAL_COUNT
  detector: [NB_SCATS_SITE, NB_DETECTOR]
  slots: 96
  values: *values
  missing: [-1, -1022, -1023]
