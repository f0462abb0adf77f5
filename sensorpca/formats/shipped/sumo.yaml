# SUMO's induction-loop output, in which times are seconds since the simulation began.
# Checked against SUMO's page on induction loops (E1): the attributes, their units, and -1.
origin: 2024-01-01  # a Monday
time: begin
detector: id
values:
  - {column: nVehContrib, measure: count}
  - {column: occupancy, measure: occupancy}
  - {column: speed, measure: speed, unit: m/s}
missing: [-1]
