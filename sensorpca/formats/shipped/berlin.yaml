# Berlin: a row an hour and lane (det_val_hr_*), or an hour and cross-section (mq_hr_*).
# Checked against the publisher's readme: the headers, km/h, and that hour 8 is 08:00 to 08:59.
# It does not mention the time zone or -1, which the data have where no vehicle passed.
timezone: Europe/Berlin
day_first: true
time: [tag, stunde]
detector: detid_15
values:
  - {column: q_kfz_det_hr, measure: count}
  - {column: v_kfz_det_hr, measure: speed}
missing: [-1]
otherwise:
  time: [tag, stunde]
  detector: mq_name
  values:
    - {column: q_kfz_mq_hr, measure: count}
    - {column: v_kfz_mq_hr, measure: speed}
  missing: [-1]
