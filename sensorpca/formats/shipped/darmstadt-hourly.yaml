# Darmstadt, one junction by the hour: two columns a detector.
# Not checked against the city's documentation. The units are those in the headings. The city's own
# download, headed "Intervallbeginn", has periods of other lengths too and is not covered.
timezone: Europe/Berlin
time: Datetime
values:
  - {pattern: '(.+) \(Belegungen/Intervall\)', measure: count}
  # Occupied milliseconds; 36,000 of them are 1% of an hour.
  - {pattern: '(.+) \(Verweilzeit/Intervall\) \[ms\]', measure: occupancy, divide_by: 36000}
invalid_if: {'Intervall [ms]': [0, 7200000]}  # the rows at the clock changes
