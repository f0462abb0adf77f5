"""Prints the rows that traffic-anomaly flags, as CSV: python traffic_anomaly_flags.py LOG.csv

It runs on the whole log at once, and on the six weeks that end with each week, as its manual
advises. In both cases it uses readings later than the one that it evaluates.
"""

import sys

import pandas as pd
from traffic_anomaly import anomaly, decompose

THRESHOLDS = {"z-score": (1.5, 2, 2.5, 3, 3.5, 4.5), "GEH": (3.5, 6, 8, 10, 13, 16)}
COLUMNS = {
    "datetime_column": "time",
    "value_column": "value",
    "entity_grouping_columns": ["detector", "measure", "last_week"],
}
# The default of 480 rows in seven days would drop every row of a feed that has 360 a week.
# This is a third of them, as in the manual's example.
MIN_WINDOW_ROWS = 120

log = pd.read_csv(sys.argv[1], parse_dates=["time"]).melt(["time", "detector"], var_name="measure")
log["week"] = (log["time"] - log["time"].min()).dt.days // 7
windows = {
    "whole": log.assign(last_week=-1),
    "six weeks": pd.concat(log.assign(last_week=log["week"] + offset) for offset in range(6)),
}
flags = []
for window, rows in windows.items():
    decomposition = decompose(rows, **COLUMNS, min_rolling_window_samples=MIN_WINDOW_ROWS)
    for test, thresholds in THRESHOLDS.items():
        for threshold in thresholds:
            evaluated = anomaly(
                decomposition, **COLUMNS, entity_threshold=threshold, GEH=test == "GEH"
            )
            flagged = evaluated.query("anomaly and (last_week == -1 or last_week == week)")
            setting = {"window": window, "test": test, "threshold": float(threshold)}
            flags.append(flagged[["time", "detector", "measure"]].assign(**setting))
pd.concat(flags).to_csv(sys.stdout, index=False)
