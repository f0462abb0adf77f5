"""Scores traffic incidents against expert-labelled episodes, on feeds that are off at night.

FOLDER holds melbourne.csv, seattle.csv and labels.csv. Only what begins after a city's first three
weeks is scored. An episode is 30 minutes or more that half of the experts marked at one site. It is
"found" (recall) if an incident names that site while it lasts. An incident is "marked" (precision)
if a quarter of the experts marked one of its sites between its onset and its closing.
"""

import argparse
import io
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from common import Dataset, get_weekday, read_dataset
from injection import scale_values
from outcomes import (
    collect_incidents,
    compute_detection_delay,
    format_fraction,
    iter_active_events,
    iter_opening_events,
)

from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block
from sensorpca.stream.results import Output
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY, HOUR, MINUTE, WEEK

CITIES = ("melbourne", "seattle")
TRAINING_PERIOD = 3 * WEEK
# The peer's best setting is the one that comes closest to both targets.
TARGET_RECALL = 0.65
TARGET_PRECISION = 0.75
PEER_SCRIPT = Path(__file__).parent / "peers" / "traffic_anomaly_flags.py"


class SitePeriod(NamedTuple):
    """A labelled episode or an alarm."""

    sites: frozenset[str]
    start_time: int
    end_time: float


class DetectionScore(NamedTuple):
    detected_episodes: list[SitePeriod]
    missed_episodes: list[SitePeriod]
    true_alarms: list[SitePeriod]
    false_alarms: list[SitePeriod]
    alarm_fraction: float  # of all readings; long alarms detect more episodes by chance

    @property
    def episode_count(self):
        return len(self.detected_episodes) + len(self.missed_episodes)

    @property
    def alarm_count(self):
        return len(self.true_alarms) + len(self.false_alarms)

    @property
    def recall(self):
        return len(self.detected_episodes) / max(self.episode_count, 1)

    @property
    def precision(self):
        return len(self.true_alarms) / max(self.alarm_count, 1)

    def __str__(self):
        recall = format_fraction(len(self.detected_episodes), self.episode_count)
        precision = format_fraction(len(self.true_alarms), self.alarm_count)
        return f"found {recall}, marked {precision}, {self.alarm_fraction:.1%} of the time"


def read_timed_csv(source):
    """Read a CSV file, with its `time` column as milliseconds since the epoch."""
    return pl.read_csv(source, try_parse_dates=True).with_columns(pl.col("time").dt.epoch("ms"))


def extract_sites(channels):
    return frozenset(split_channel(channel)[0] for channel in channels)


def select_site(dataset: Dataset, site) -> Dataset:
    table = dataset.table
    channels = tuple(channel for channel in table.channels if split_channel(channel)[0] == site)
    return replace(dataset, table=Block(table.times, channels, table.select_channels(channels)))


def group_into_periods(dataset: Dataset, rows, min_duration, max_gap=0) -> list[SitePeriod]:
    """Group each site's `rows` into runs of consecutive times, across gaps up to `max_gap` ms."""
    interval = dataset.interval
    periods = []
    for site in sorted(extract_sites(dataset.table.channels)):
        times = np.unique(rows.filter(detector=site)["time"].to_numpy())
        for run in np.split(times, np.flatnonzero(np.diff(times) > interval + max_gap) + 1):
            if len(run) * interval >= min_duration:
                periods.append(SitePeriod(frozenset([site]), int(run[0]), int(run[-1]) + interval))
    return periods


def extract_alarms(dataset: Dataset, outputs: Iterable[Output]) -> list[SitePeriod]:
    """Convert the traffic incidents to alarms. An incident without channels covers all sites."""
    return [
        SitePeriod(
            extract_sites(incident.channels or dataset.table.channels),
            incident.start_time,
            min(incident.end_time, dataset.end_time),
        )
        for incident in collect_incidents(outputs, "traffic")
    ]


def collect_per_site_alarms(dataset: Dataset) -> list[SitePeriod]:
    """Run each site as a separate area."""
    areas = [select_site(dataset, site) for site in sorted(extract_sites(dataset.table.channels))]
    return [alarm for area in areas for alarm in extract_alarms(area, area.run_reducer())]


def score_alarms(dataset: Dataset, labels, alarms: list[SitePeriod], half=None) -> DetectionScore:
    """Score the whole period after training, or only its `half` 0 or 1."""
    times = dataset.table.times
    sites = sorted(extract_sites(dataset.table.channels))
    boundaries = np.linspace(times[0] + TRAINING_PERIOD, dataset.end_time, 3)
    start_time, end_time = boundaries[[0, 2] if half is None else [half, half + 1]]

    def get_cell_index(period: SitePeriod):
        rows = slice(*times.searchsorted([period.start_time, period.end_time]))
        return rows, [sites.index(site) for site in period.sites]

    def build_mask(periods: list[SitePeriod]):
        mask = np.zeros((len(times), len(sites)), bool)
        for period in periods:
            mask[get_cell_index(period)] = True
        return mask

    def partition_by_overlap(periods: list[SitePeriod], mask):
        overlapping: list[SitePeriod] = []
        disjoint: list[SitePeriod] = []
        for period in periods:
            if start_time <= period.start_time < end_time:
                (overlapping if mask[get_cell_index(period)].any() else disjoint).append(period)
        return overlapping, disjoint

    episodes = group_into_periods(dataset, labels.filter(pl.col("share") >= 0.5), 30 * MINUTE)
    label_mask = build_mask(
        group_into_periods(dataset, labels.filter(pl.col("share") >= 0.25), dataset.interval)
    )
    alarm_mask = build_mask(alarms)
    detected, missed = partition_by_overlap(episodes, alarm_mask)
    true_alarms, false_alarms = partition_by_overlap(alarms, label_mask)
    has_data = ~np.isnan(dataset.table.values).all(axis=1)
    is_scored = (start_time <= times) & (times < end_time) & has_data
    alarm_fraction = float(alarm_mask[is_scored].mean())
    return DetectionScore(detected, missed, true_alarms, false_alarms, alarm_fraction)


def is_operating_time(times):
    """These feeds operate Monday to Friday, from 06:00."""
    return (get_weekday(times) < 5) & (times % DAY >= 6 * HOUR)


def find_false_silence_events(dataset: Dataset, outputs: Iterable[Output]) -> list[Event]:
    """Find `silent` incidents after training for which no reading was missing in operating time."""
    table = dataset.table
    false_events = []
    for event in iter_opening_events(outputs):
        if event.cause == "silent" and event.time >= table.times[0] + TRAINING_PERIOD:
            start_time = event.since - event.since % dataset.interval
            times = np.arange(start_time, event.time, dataset.interval)
            is_complete = ~np.isnan(table.select_channels(event.channels or table.channels)).any(
                axis=1
            )
            if np.isin(times[is_operating_time(times)], table.times[is_complete]).all():
                false_events.append(event)
    return false_events


def run_outage_trials(dataset: Dataset, start_hours=(6, 9, 13, 18), seed=0):
    """Remove four hours of data from each of `start_hours`, on a working day after training.

    Returns, by start time, the minutes until a feed incident and the severities of its events.
    """
    rng = np.random.default_rng(seed)
    times = dataset.table.times
    has_data = ~np.isnan(dataset.table.values).all(axis=1)
    is_candidate = has_data & (times >= times[0] + TRAINING_PERIOD)
    is_candidate &= times < dataset.end_time - DAY
    start_rows = [
        int(rng.choice(np.flatnonzero(is_candidate & (times % DAY == hour * HOUR))))
        for hour in start_hours
    ]
    outage_days = 4 / 24
    results = {}
    for trial in dataset.iter_trials(start_rows):
        rows = dataset.get_row_slice(trial.start_row, outage_days)
        values = scale_values(dataset, rows, slice(None), np.nan)
        events = [
            event
            for event in iter_active_events(trial.run_reducer(outage_days, values), "feed")
            if event.time > trial.start_time
        ]
        delay_minutes = compute_detection_delay(events, trial.start_time) / MINUTE
        results[trial.start_time] = delay_minutes, [event.severity for event in events]
    return results


def collect_peer_alarms(python, log, dataset: Dataset):
    """Return the peer's alarms for each of its settings and each way of grouping its flags."""
    csv = subprocess.run([python, PEER_SCRIPT, log], check=True, stdout=subprocess.PIPE).stdout
    flags_by_setting = read_timed_csv(io.BytesIO(csv)).partition_by(
        "window", "test", "threshold", as_dict=True
    )
    measure_sets = ("flow",), ("speed",), ("flow", "speed")
    return {
        (*setting, "+".join(measures), min_minutes, max_gap_minutes): group_into_periods(
            dataset,
            flags.filter(pl.col("measure").is_in(measures)),
            min_duration=min_minutes * MINUTE,
            max_gap=max_gap_minutes * MINUTE,
        )
        for setting, flags in flags_by_setting.items()
        for measures, min_minutes, max_gap_minutes in product(measure_sets, (15, 30), (0, 60))
    }


def print_scores(title, dataset: Dataset, labels, alarms: list[SitePeriod]):
    print(f"{title}: {score_alarms(dataset, labels, alarms)}")
    for half in (0, 1):
        print(f"  half {half + 1}: {score_alarms(dataset, labels, alarms, half)}")


def print_city_results(city, dataset: Dataset, labels):
    outputs = dataset.run_reducer()
    print_scores(f"{city} as one area", dataset, labels, extract_alarms(dataset, outputs))
    print_scores(f"{city}, an area a site", dataset, labels, collect_per_site_alarms(dataset))
    false_event_count = len(find_false_silence_events(dataset, outputs))
    print(f"{city}: {false_event_count} incidents for routine silence")
    for start_time, (delay_minutes, severities) in run_outage_trials(dataset).items():
        print(
            f"  outage from {dataset.format_time(start_time)}:"
            f" told after {delay_minutes:.0f} min {severities}"
        )


def print_peer_results(python, directory, datasets: dict[str, Dataset], labels):
    alarms = {
        city: collect_peer_alarms(python, directory / f"{city}.csv", dataset)
        for city, dataset in datasets.items()
    }

    def compute_target_ratio(city, setting):
        score = score_alarms(datasets[city], labels, alarms[city][setting])
        return min(score.recall / TARGET_RECALL, score.precision / TARGET_PRECISION)

    settings = {
        f"defaults, {window}": (window, "z-score", 3.5, "flow+speed", 15, 0)
        for window in ("six weeks", "whole")
    }
    for city in datasets:
        settings[f"best on {city}"] = max(
            alarms[city], key=lambda setting: compute_target_ratio(city, setting)
        )
    print("traffic-anomaly (window, test, threshold, measures, least minutes, minutes bridged)")
    for (title, setting), city in product(settings.items(), datasets):
        print_scores(f"{city}, {title} {setting}", datasets[city], labels, alarms[city][setting])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="folder", type=Path)
    parser.add_argument("--peer", metavar="PYTHON", help="one that has traffic-anomaly and pandas")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    directory = arguments.directory
    labels = read_timed_csv(directory / "labels.csv")
    datasets = {
        city: read_dataset(directory / f"{city}.csv", settings=arguments.set) for city in CITIES
    }
    for city, dataset in datasets.items():
        print_city_results(city, dataset, labels)
    if arguments.peer:
        print_peer_results(arguments.peer, directory, datasets, labels)


if __name__ == "__main__":
    main()
