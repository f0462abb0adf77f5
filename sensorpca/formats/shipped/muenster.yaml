# Münster: a file a day, a row a detector, a column an hour.
# Checked against the notes that come with the data: how detectors are named. They do not say
# whether a heading starts or ends its hour; headings from 0:00 to 23:00 are taken as starts.
timezone: Europe/Berlin
detectors: {include: '^MQ_', group: 'MQ_(\d+)'}  # the other rows are tests and totals
date_in_header: 'Date: *(\S+)'
detector: 1
detector_pattern: '(.*?) *\(MQ\d+\)'
slots: 24
gaps_unmarked: true
values:
  - {pattern: '\d+:00(?::00)?', measure: count}
