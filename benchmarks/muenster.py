"""Measures the rate, precision and recall of warnings on Münster's counts of 2015, by half-year.

The reference is a channel's daily total relative to the area's, divided by its median of the
three previous weeks. It is computed from the readings alone.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from common import Dataset, align_filled_outputs, create_parser, load_dataset
from outcomes import collect_incidents, format_fraction, iter_active_events

from sensorpca.monitor.incidents import Event
from sensorpca.stream.results import Output
from sensorpca.util.durations import DAY


class KnownEvent(NamedTuple):
    date: str
    channel_prefix: str  # empty for the whole feed
    description: str


HALF_YEARS = (("2015-01-01", "2015-07-01"), ("2015-07-01", "2016-01-01"))
CONSTANT_DETECTOR = "MQ_01230_FV1_G"  # reads 3601 in every hour, so none of its readings is valid
# Model-labelled from the data, to within three days.
KNOWN_EVENTS = (
    KnownEvent("2015-01-01", CONSTANT_DETECTOR, "reads 3601"),
    KnownEvent("2015-01-14", "MQ_03050_FV3_R", "falls to 1%"),
    KnownEvent("2015-02-17", "MQ_08063", "halves"),
    KnownEvent("2015-02-19", "MQ_03070", "is absent"),
    KnownEvent("2015-02-22", "MQ_01100", "is absent"),
    KnownEvent("2015-03-14", "MQ_08120", "rises by half"),
    KnownEvent("2015-10-05", "MQ_08065_FV1_G", "falls to 13%"),
    *(KnownEvent(f"2015-{day}", "", "no data") for day in ("05-14", "05-19", "11-15", "12-10")),
)


class GainWarning(NamedTuple):
    event: Event
    ratio: float  # in the three days after the warning; the median over its channels, or NaN

    @property
    def is_persistent(self) -> bool:
        return self.ratio <= 0.85 if self.event.cause == "low" else self.ratio >= 1.15


class ReplacementCounts(NamedTuple):
    reading_count: int  # positive readings on normal days
    replaced_by_channel: Counter[str]  # those of them that were replaced by an estimate

    def __str__(self) -> str:
        rate = 1e4 * self.replaced_by_channel.total() / self.reading_count
        return f"{rate:.2f} in 10,000; most of {dict(self.replaced_by_channel.most_common(4))}"


def compute_nanmedian(values, axis=0):
    """Like `np.nanmedian`, but without a warning for an all-NaN slice."""
    return np.ma.median(np.ma.masked_invalid(values), axis=axis).filled(np.nan)


class DailyReference:
    """Each channel's daily total relative to the area's.

    `relative_totals` has shape (days, channels), and is NaN where under 90% of a day has data.
    Day indices count from the first local day of the log.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        epoch_days = dataset.to_local_times() // DAY
        self.first_epoch_day = int(epoch_days[0])
        self.row_days = epoch_days - self.first_epoch_day
        values = np.ma.masked_invalid(dataset.table.values)
        values[values < 0] = np.ma.masked
        daily_means = np.full((self.row_days[-1] + 1, values.shape[1]), np.nan)
        for day in np.unique(self.row_days):
            rows = values[self.row_days == day]
            is_complete = rows.count(axis=0) * dataset.interval >= 0.9 * DAY
            daily_means[day, is_complete] = rows.mean(axis=0).filled(np.nan)[is_complete]
        # The median channel represents the area. A sum would change with the set of detectors.
        baseline = compute_nanmedian(daily_means)
        is_positive = baseline > 0
        area_level = compute_nanmedian(daily_means[:, is_positive] / baseline[is_positive], axis=1)
        self.relative_totals = daily_means / np.where(area_level > 0, area_level, np.nan)[:, None]

    @property
    def day_count(self):
        return len(self.relative_totals)

    def get_day_index(self, time):
        (local_time,) = self.dataset.to_local_times([int(min(time, self.dataset.end_time))])
        return int(local_time // DAY) - self.first_epoch_day

    def parse_day_index(self, date):
        return int(np.datetime64(date, "D").astype(int)) - self.first_epoch_day

    def find_columns(self, channels):
        return [self.dataset.table.channels.index(channel) for channel in channels]

    def compute_ratios(self, days, onset_day, columns=slice(None)):
        """Divide `days` by the median of the 21 days before `onset_day`, if 7 of them have data."""
        history = self.relative_totals[max(onset_day - 21, 0) : max(onset_day, 1), columns]
        baseline = compute_nanmedian(history)
        has_baseline = (np.isfinite(history).sum(axis=0) >= 7) & (baseline > 0)
        return self.relative_totals[days, columns] / np.where(has_baseline, baseline, np.nan)


def collect_warnings(reference: DailyReference, outputs: list[Output], days: range) -> list[Event]:
    """Return each incident's first warning or critical event, if it is within `days`."""
    events = (incident.first_warning for incident in collect_incidents(outputs))
    return [event for event in events if event and reference.get_day_index(event.time) in days]


def evaluate_gain_warnings(reference: DailyReference, events: list[Event]) -> list[GainWarning]:
    results = []
    for event in events:
        if event.kind == "detector" and event.cause in ("low", "high"):
            warning_day = reference.get_day_index(event.time - 1)
            ratios = reference.compute_ratios(
                slice(warning_day + 1, warning_day + 4),
                onset_day=reference.get_day_index(event.since),
                columns=reference.find_columns(event.channels),
            )
            means = np.ma.masked_invalid(ratios).mean(axis=0).filled(np.nan)
            results.append(GainWarning(event, float(compute_nanmedian(means[:, None])[0])))
    return results


def match_known_events(
    reference: DailyReference, outputs: list[Output]
) -> dict[KnownEvent, Event | None]:
    """For each known event, find the first warning that names it from 3 days before to 10 after.

    An outage of the whole feed must be reported on the same day.
    """
    warnings = [
        (reference.get_day_index(event.time), event)
        for event in iter_active_events(outputs)
        if event.severity != "info"
    ]

    def is_match(event: Event, delay_days, channel_prefix):
        if not channel_prefix:
            return event.kind == "feed" and not event.channels and delay_days == 0
        has_channel = any(channel.startswith(channel_prefix) for channel in event.channels)
        return has_channel and event.kind != "traffic" and -3 <= delay_days <= 10

    matches = {}
    for known_event in KNOWN_EVENTS:
        onset_day = reference.parse_day_index(known_event.date)
        matching = (
            event
            for day, event in warnings
            if is_match(event, day - onset_day, known_event.channel_prefix)
        )
        matches[known_event] = next(matching, None)
    return matches


def mask_normal_days(reference: DailyReference, outputs: Iterable[Output] = ()):
    """Mask the days within 10% of the three previous weeks. Returns shape (days, channels).

    A persistent fault becomes its own baseline. So if `outputs` is given, a day during a detector
    incident must also be within 10% of the three weeks before that incident's onset.
    """
    ratios = np.array([reference.compute_ratios(day, day) for day in range(reference.day_count)])
    is_normal = np.abs(ratios - 1) <= 0.1
    for incident in collect_incidents(outputs, "detector"):
        onset_day = reference.get_day_index(incident.start_time)
        days = slice(onset_day, reference.get_day_index(incident.end_time) + 1)
        columns = reference.find_columns(incident.channels)
        is_deviating = np.abs(reference.compute_ratios(days, onset_day, columns) - 1) > 0.1
        is_normal[days, columns] &= ~is_deviating
    is_normal[:, reference.find_columns([f"{CONSTANT_DETECTOR}.count"])] = False
    return is_normal


def count_replaced_readings(
    reference: DailyReference, is_estimated, is_normal_day, days: range
) -> ReplacementCounts:
    table = reference.dataset.table
    is_in_period = np.isin(reference.row_days, days)
    is_valid = is_normal_day[reference.row_days] & (table.values > 0) & is_in_period[:, None]
    counts = dict(zip(table.channels, (is_valid & is_estimated).sum(axis=0).tolist(), strict=True))
    return ReplacementCounts(int(is_valid.sum()), +Counter(counts))


def print_results(dataset: Dataset, outputs: list[Output]):
    """`outputs` must come from a run with `filled=True`. The table may end before the year does."""
    reference = DailyReference(dataset)
    _, is_estimated = align_filled_outputs(dataset.table, outputs)
    is_normal_day = mask_normal_days(reference, outputs)
    is_normal_ignoring_incidents = mask_normal_days(reference)
    for start_date, end_date in HALF_YEARS:
        days = range(reference.parse_day_index(start_date), reference.parse_day_index(end_date))
        day_count = sum(day < reference.day_count for day in days)
        if not day_count:
            continue
        events = collect_warnings(reference, outputs, days)
        causes = Counter(f"{event.kind} {event.cause}" for event in events).most_common()
        print(f"from {start_date}: {len(events) / day_count:.2f} warnings a day {dict(causes)}")
        gain_warnings = evaluate_gain_warnings(reference, events)
        evaluated = [warning for warning in gain_warnings if np.isfinite(warning.ratio)]
        persistent_count = sum(warning.is_persistent for warning in evaluated)
        print(
            f"  gain warnings that lasted: {format_fraction(persistent_count, len(evaluated))};"
            f" {len(gain_warnings) - len(evaluated)} cannot be judged"
        )
        for title, mask in (
            ("good readings replaced", is_normal_day),
            ("with lasting faults as ordinary", is_normal_ignoring_incidents),
        ):
            print(f"  {title}: {count_replaced_readings(reference, is_estimated, mask, days)}")
    for known_event, event in match_known_events(reference, outputs).items():
        outcome = "NO WARNING"
        if event:
            outcome = f"{event.kind} {event.cause}, {dataset.format_time(event.time)}"
        print(f"{' '.join(filter(None, known_event))}: {outcome}")


def main():
    parser = create_parser(__doc__)
    parser.set_defaults(format="muenster")
    dataset = load_dataset(parser.parse_args())
    print_results(dataset, dataset.run_reducer(filled=True))


if __name__ == "__main__":
    main()
