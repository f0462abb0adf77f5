# WebTRIS (National Highways): a file a site, which the lines above the header name, or the rows of
# a daily report. Not checked against the publisher's documentation: the first header is that of a
# real file, whose speeds look like km/h, and the second is as programs that use the API name it.
timezone: Europe/London
day_first: true
time: [Local Date, Local Time]
round_down_minutes: 15  # a row bears the last minute of its quarter of an hour
detector_in_header: 'Site Name\s*\n\S+\s(\S+)'
values:
  - {column: Total Carriageway Flow, measure: count}
  - {column: Speed Value, measure: speed}
otherwise:
  time: [Report Date, Time Period Ending]
  round_down_minutes: 15
  detector: Site Name
  values:
    - {column: Total Volume, measure: count}
    - {column: Avg mph, measure: speed, unit: mph}
