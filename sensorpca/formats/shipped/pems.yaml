# PeMS (Caltrans) contour reports: a workbook a day and quantity, dated on its second sheet.
# A time is a start in the field specification of PeMS's five-minute data, as others quote it.
# Not checked: any documentation of these reports. Their units are judged from real workbooks.
timezone: America/Los_Angeles
day_first: false
date_in_header: 'Start Date\s+(\S+)'
time: Time
detector: VDS
values:
  - {pattern: AggFlow, measure: count}
  - {pattern: AggOccupancy, measure: occupancy, unit: fraction}
  - {pattern: AggSpeed, measure: speed, unit: mph}
invalid_if: {'% Observed': [0]}  # wholly imputed
