"""Measures the detection of a crash, and of a drop in the traffic of a whole area.

With --stations, crashes are injected into a log of freeway speeds. Otherwise the traffic of a log,
or of a simulation, is multiplied by 0.4 for the rest of a working day.
"""

from collections import Counter
from typing import NamedTuple

import injection
import numpy as np
import polars as pl
from common import Dataset, create_parser, get_weekday, load_dataset, simulate_dataset
from outcomes import (
    collect_incidents,
    compute_detection_delay,
    format_fraction,
    iter_active_events,
)

from sensorpca.monitor.incidents import Event
from sensorpca.util.channels import get_measures
from sensorpca.util.durations import DAY, HOUR, MINUTE

CRASH_DURATION_DAYS = 90 * MINUTE / DAY


class CrashResult(NamedTuple):
    start_time: int
    channels: set[str]
    delay_minutes: float  # until a traffic incident names at least three of the six stations
    is_detected_in_baseline: bool  # such an incident also occurs in the unmodified log
    events: list[Event]  # of any kind, that name one of the stations


class TrafficDropResult(NamedTuple):
    """The first event of each incident, except those that also occur in the unmodified log."""

    start_time: int
    delay_hours: float  # until the first traffic event
    traffic_events: list[Event]
    other_events: list[Event]


def sample_adjacent_stations(stations, rng):
    """Return the speed channels of a random station and the five nearest on its carriageway."""
    candidates = stations.filter(pl.len().over("group") >= 6)
    centre = candidates.row(int(rng.integers(len(candidates))), named=True)
    north = pl.col("latitude") - centre["latitude"]
    east = (pl.col("longitude") - centre["longitude"]) * np.cos(np.radians(centre["latitude"]))
    nearest = candidates.filter(group=centre["group"]).sort(north**2 + east**2).head(6)
    return tuple(f"{detector}.speed" for detector in nearest["detector"])


def compute_crash_delay(events: list[Event], channels: set[str], start_time):
    """Return the ms until a traffic event names at least three of `channels`."""
    matching = (
        event
        for event in events
        if event.kind == "traffic" and len(channels & set(event.channels)) >= 3
    )
    return compute_detection_delay(matching, start_time)


def run_crash_trials(dataset: Dataset, stations_path, trial_count=20, seed=0) -> list[CrashResult]:
    """Slow six stations from about 95 to about 15 km/h for 90 minutes, in daytime from day 4 on.

    `stations_path` is a CSV file with the columns detector, group, latitude and longitude.
    """
    rng = np.random.default_rng(seed)
    table = dataset.table
    stations = pl.read_csv(stations_path)
    hour = dataset.to_local_times() % DAY / HOUR
    is_candidate = (table.times >= table.times[0] + 3 * DAY) & (hour >= 6) & (hour < 21)
    channels_by_start_row: dict[int, set[str]] = {}
    for row in rng.permutation(np.flatnonzero(is_candidate)).tolist():
        adjacent = sample_adjacent_stations(stations, rng)
        speeds = table[dataset.get_row_slice(row, CRASH_DURATION_DAYS)].select_channels(adjacent)
        is_free_flow = 85 <= speeds.mean() <= 105 and speeds[0].min() >= 70
        if is_free_flow and len(channels_by_start_row) < trial_count:
            channels_by_start_row[row] = set(adjacent)
    results = []
    for trial in dataset.iter_trials(channels_by_start_row):
        channels = channels_by_start_row[trial.start_row]
        rows = dataset.get_row_slice(trial.start_row, CRASH_DURATION_DAYS)
        columns = [table.channels.index(channel) for channel in channels]
        values = injection.scale_values(dataset, rows, columns, 15 / 95)
        baseline_events = list(iter_active_events(trial.run_reducer(CRASH_DURATION_DAYS)))
        events = list(iter_active_events(trial.run_reducer(CRASH_DURATION_DAYS, values)))
        baseline_delay = compute_crash_delay(baseline_events, channels, trial.start_time)
        results.append(
            CrashResult(
                start_time=trial.start_time,
                channels=channels,
                delay_minutes=compute_crash_delay(events, channels, trial.start_time) / MINUTE,
                is_detected_in_baseline=baseline_delay < np.inf,
                events=[event for event in events if channels & set(event.channels)],
            )
        )
    return results


def mask_normal_working_days(dataset: Dataset):
    """Mask the rows of complete working days whose mean reading is within 15% of the median."""
    row_means = np.ma.masked_invalid(dataset.table.values).mean(axis=1).filled(np.nan)
    days, day_indices = np.unique(dataset.to_local_times() // DAY, return_inverse=True)
    daily_totals = np.bincount(day_indices, row_means)
    is_working_day = get_weekday(days * DAY) < 5
    deviation = np.abs(daily_totals / np.nanmedian(daily_totals[is_working_day]) - 1)
    return (is_working_day & (deviation < 0.15))[day_indices]


def run_traffic_drop_trials(
    dataset: Dataset, start_hours=(6, 8, 11, 14, 17, 19), seed=0
) -> list[TrafficDropResult]:
    """Multiply all measures but speed by 0.4 from each of `start_hours` to midnight.

    Trials start on days 21 to 60. Each runs until the next noon, to include the recovery's events.
    """
    rng = np.random.default_rng(seed)
    times = dataset.table.times
    time_of_day = dataset.to_local_times() % DAY
    elapsed_days = (times - times[0]) / DAY
    is_candidate = mask_normal_working_days(dataset)
    is_candidate &= (elapsed_days >= 21) & (elapsed_days <= min(60, dataset.duration_days - 1.5))
    start_rows = [
        int(rng.choice(np.flatnonzero(is_candidate & (time_of_day == hour * HOUR))))
        for hour in start_hours
    ]
    column_mask = get_measures(dataset.table.channels) != "speed"
    results = []
    for trial in dataset.iter_trials(start_rows):
        drop_days = 1 - time_of_day[trial.start_row] / DAY
        trial_days = drop_days + 0.5
        rows = dataset.get_row_slice(trial.start_row, drop_days)
        values = injection.scale_values(dataset, rows, column_mask, 0.4)
        baseline_keys = {
            (event.kind, event.channels)
            for event in iter_active_events(trial.run_reducer(trial_days))
        }
        incidents = collect_incidents(
            event
            for event in iter_active_events(trial.run_reducer(trial_days, values))
            if (event.kind, event.channels) not in baseline_keys
        )
        first_events = [incident.events[0] for incident in incidents]
        traffic_events = [event for event in first_events if event.kind == "traffic"]
        other_events = [event for event in first_events if event.kind != "traffic"]
        delay_hours = compute_detection_delay(traffic_events, trial.start_time) / HOUR
        results.append(
            TrafficDropResult(trial.start_time, delay_hours, traffic_events, other_events)
        )
    return results


def print_crashes(dataset: Dataset, results: list[CrashResult]):
    delays = np.array([result.delay_minutes for result in results])
    baseline_count = sum(result.is_detected_in_baseline for result in results)
    print(
        f"crashes named within 15 min: {format_fraction((delays <= 15).sum(), len(delays))},"
        f" at all: {np.isfinite(delays).sum()}, median {np.median(delays):.0f} min;"
        f" named in the unchanged log too: {baseline_count}"
    )
    incidents = collect_incidents(dataset.run_reducer(), "traffic")
    warning_count = sum(bool(incident.first_warning) for incident in incidents)
    print(f"unchanged log: {len(incidents)} traffic incidents, {warning_count} of them warnings")


def print_traffic_drops(dataset: Dataset, results: list[TrafficDropResult]):
    correct_count = sum(
        len(result.traffic_events) == 1 and result.delay_hours <= 3 for result in results
    )
    correct = format_fraction(correct_count, len(results))
    print(f"falls that are one traffic incident within 3 h: {correct}")
    for result in results:
        other_counts = Counter(
            f"{event.kind} {event.cause} {event.severity}" for event in result.other_events
        )
        print(
            f"  {dataset.format_time(result.start_time)}: {len(result.traffic_events)} traffic,"
            f" after {result.delay_hours:.2f} h; others {dict(other_counts)}"
        )


def main():
    parser = create_parser(__doc__, log_nargs="*")
    parser.add_argument("--stations", help="a CSV file: detector, group, latitude, longitude")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.log:
        dataset = load_dataset(arguments)
    else:
        dataset, _ = simulate_dataset(arguments.set, detectors=120, days=35)
    if arguments.stations:
        print_crashes(dataset, run_crash_trials(dataset, arguments.stations, seed=arguments.seed))
    else:
        print_traffic_drops(dataset, run_traffic_drop_trials(dataset, seed=arguments.seed))


if __name__ == "__main__":
    main()
