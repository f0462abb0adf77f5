# Paris, the permanent counters: a row a link and hour, headed by labels or by field names.
# The city's notice was seen only as others quote it: a time is the end of its hour.
# Not checked: the zone of the yearly archives, whose times have no offset, and what the link's
# state means for a reading. Links marked as invalid or closed carry values, which are used.
timezone: Europe/Paris
day_first: true
stamp: end
time: Date et heure de comptage
detector: Identifiant arc
values:
  - {column: Débit horaire, measure: flow}
  - {column: Taux d'occupation, measure: occupancy}
otherwise:
  time: t_1h
  detector: iu_ac
  values:
    - {column: q, measure: flow}
    - {column: k, measure: occupancy}
