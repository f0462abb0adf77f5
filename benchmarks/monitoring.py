"""Measures the monitor's detection of faulty detectors, and its false alarm rate.

With a log of a month or more: runs the unmodified log, then the log with injected faults.
Without a log: runs simulated traffic, and compares with the simulator's ground truth.
"""

from collections import Counter
from datetime import datetime

import injection
import numpy as np
from common import Dataset, create_parser, load_dataset, simulate_dataset
from injection import InjectedFault
from outcomes import (
    collect_incidents,
    collect_scores,
    compute_detection_delay,
    format_fraction,
    iter_active_events,
    iter_opening_events,
)

from sensorpca.monitor.incidents import Event
from sensorpca.stream.results import Output
from sensorpca.util.channels import ADDITIVE_MEASURES, get_measures
from sensorpca.util.durations import DAY, HOUR, MINUTE

MIN_BUSY_FLOW = 100  # vehicles per hour, averaged over day and night
# (detector count, interval, days)
SIMULATIONS = ((600, 5 * MINUTE, 28), (600, HOUR, 56), (120, 20_000, 28))


def compute_exceedance_rates(outputs: list[Output]):
    """For SPE and T², return the fraction of the scored intervals that exceed the limit."""
    figures, _ = collect_scores(outputs)
    is_scored = ~np.isnan(figures["spe"])
    return {
        name: float((figures[name] > figures[f"{name}_limit"])[is_scored].mean())
        for name in ("spe", "t2")
    }


def measure_fault_delays(
    dataset: Dataset, faults: list[InjectedFault], severities
) -> dict[InjectedFault, float]:
    """For each fault, return the hours until an event of one of `severities` names its channel."""
    table = dataset.table
    outputs = dataset.run_reducer(injection.inject_faults(table.values, faults))
    events = [
        event for event in iter_active_events(outputs, "detector") if event.severity in severities
    ]
    delay_hours = {}
    for fault in faults:
        matching = (event for event in events if table.channels[fault.column] in event.channels)
        onset_time = int(table.times[fault.rows.start])
        delay_hours[fault] = compute_detection_delay(matching, onset_time) / HOUR
    return delay_hours


def measure_detection_delays(
    dataset: Dataset, baseline_outputs: list[Output], seed=0
) -> dict[InjectedFault, float]:
    """For each two-day fault, return the hours until an event of any severity."""
    rng = np.random.default_rng(seed)
    faults = injection.sample_scattered_faults(dataset, rng, collect_incidents(baseline_outputs))
    return measure_fault_delays(dataset, faults, ("info", "warning", "critical"))


def measure_warning_delays(
    dataset: Dataset, baseline_outputs: list[Output], seed=0
) -> dict[InjectedFault, float]:
    """For each week-long fault on a busy lane, return the hours until a warning."""
    means = np.ma.masked_invalid(dataset.table.values).mean(axis=0).filled(0)
    is_additive = np.isin(get_measures(dataset.table.channels), ADDITIVE_MEASURES)
    is_busy = is_additive & (means * HOUR / dataset.interval >= MIN_BUSY_FLOW)
    faults = injection.sample_scattered_faults(
        dataset,
        np.random.default_rng(seed),
        collect_incidents(baseline_outputs),
        days=7,
        columns=np.flatnonzero(is_busy),
    )
    return measure_fault_delays(dataset, faults, ("warning", "critical"))


def measure_quarantine_effect(dataset: Dataset, trial_count=3, seed=0):
    """Inject week-long faults into 5% of the channels, with quarantine on and off.

    Returns the virtual detectors' RMS error with quarantine divided by that without. Then, with
    and without quarantine, the largest ratio of the final SPE limit to the unmodified log's.
    """
    rng = np.random.default_rng(seed)
    start_rows = injection.sample_trial_rows(dataset, rng, trial_count, trial_days=7)
    faults = {row: injection.sample_week_long_faults(dataset, rng, row) for row in start_rows}
    squared_errors = {True: np.float64(0), False: np.float64(0)}
    max_limit_ratios = {True: 0.0, False: 0.0}
    for is_enabled in (True, False):
        variant = dataset.with_settings("monitor", quarantine=is_enabled)
        for trial in variant.iter_trials(start_rows):
            values = injection.inject_faults(dataset.table.values, faults[trial.start_row])
            baseline_figures, baseline_virtual = collect_scores(trial.run_reducer(7))
            faulty_figures, faulty_virtual = collect_scores(trial.run_reducer(7, values))
            component_count = min(baseline_virtual.shape[1], faulty_virtual.shape[1])
            errors = faulty_virtual[:, :component_count] - baseline_virtual[:, :component_count]
            squared_errors[is_enabled] += np.nansum(errors**2)
            limit_ratio = faulty_figures["spe_limit"][-1] / baseline_figures["spe_limit"][-1]
            max_limit_ratios[is_enabled] = max(max_limit_ratios[is_enabled], float(limit_ratio))
    error_ratio = float(np.sqrt(squared_errors[True] / squared_errors[False]))
    return error_ratio, max_limit_ratios[True], max_limit_ratios[False]


def measure_false_alarms(dataset: Dataset) -> tuple[float, list[Event]]:
    """On fault-free traffic, return the incidents per week and 600 detectors, and their events."""
    events = [
        event for event in iter_opening_events(dataset.run_reducer()) if event.kind != "model"
    ]
    detector_count = (get_measures(dataset.table.channels) == "count").sum()
    return len(events) / (dataset.duration_days / 7) / (detector_count / 600), events


def measure_episode_delays(outputs: list[Output], truth) -> dict[str, list[float]]:
    """By kind, return the hours until each simulated episode is detected; infinity after a day."""
    delay_hours: dict[str, list[float]] = {}
    for episode in truth:
        if episode["state"] != "open":
            continue
        onset_time = 1000 * datetime.fromisoformat(episode["since"]).timestamp()
        matching = (
            event
            for event in iter_active_events(outputs, episode["kind"])
            if set(event.channels) & set(episode["channels"])
        )
        delay = compute_detection_delay(matching, onset_time)
        delay_hours.setdefault(episode["kind"], []).append(delay / HOUR if delay <= DAY else np.inf)
    return delay_hours


def print_delays(title, delay_hours: dict[InjectedFault, float], max_hours):
    for kind in ("all", *injection.FAULT_KINDS):
        delays = np.array(
            [hours for fault, hours in delay_hours.items() if kind in ("all", fault.kind)]
        )
        if len(delays):
            detected = format_fraction((delays <= max_hours).sum(), len(delays))
            print(f"{title}, {kind}: {detected}, median {np.median(delays):.1f} h")


def print_log_results(dataset: Dataset, trial_count=3, seed=0):
    outputs = dataset.run_reducer()
    for name, rate in compute_exceedance_rates(outputs).items():
        print(f"{name} beyond its limit: {rate:.2%} of intervals")
    incidents = collect_incidents(outputs)
    warnings = [incident for incident in incidents if incident.first_warning]
    days = dataset.duration_days
    for title, selected in ("incidents", incidents), ("warnings", warnings):
        kind_counts = Counter(incident.kind for incident in selected)
        print(f"{title}: {len(selected) / days:.2f} a day, {dict(kind_counts)} in {days:.0f} days")
    detection_delays = measure_detection_delays(dataset, outputs, seed)
    print_delays("faults named in 24 h", detection_delays, max_hours=24)
    warning_delays = measure_warning_delays(dataset, outputs, seed)
    print_delays("a week's faults warned of in 5 days", warning_delays, max_hours=120)
    error_ratio, limit_ratio_on, limit_ratio_off = measure_quarantine_effect(
        dataset, trial_count, seed
    )
    print(f"virtual detectors' error, quarantine on over off: {error_ratio:.2f}")
    print(
        "SPE limit after that week over the clean run's, at most:"
        f" {limit_ratio_on:.2f} on, {limit_ratio_off:.2f} off"
    )


def print_simulation_results(detector_count, interval, days, seed=0):
    scenario = {"detectors": detector_count, "interval": interval, "days": days, "seed": seed}
    dataset, _ = simulate_dataset(**scenario)
    rate, false_alarms = measure_false_alarms(dataset)
    cause_counts = Counter(f"{event.kind} {event.cause}" for event in false_alarms)
    print(f"{detector_count} detectors every {interval // 1000} s for {days} days")
    print(f"  fault-free: {rate:.2f} incidents a week for 600 detectors {dict(cause_counts)}")
    dataset, truth = simulate_dataset(**scenario, faults=14, dropouts=4, incidents=6)
    outputs = dataset.run_reducer()
    for kind, delay_hours in measure_episode_delays(outputs, truth).items():
        detected = format_fraction(np.isfinite(delay_hours).sum(), len(delay_hours))
        print(
            f"  {kind}: {detected} found, median {np.median(delay_hours):.1f} h;"
            f" {len(collect_incidents(outputs, kind))} opened"
        )


def main():
    parser = create_parser(__doc__, log_nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=3, help="of quarantine")
    arguments = parser.parse_args()
    if arguments.log:
        print_log_results(load_dataset(arguments), arguments.trials, arguments.seed)
    else:
        for detector_count, interval, days in SIMULATIONS:
            print_simulation_results(detector_count, interval, days, arguments.seed)


if __name__ == "__main__":
    main()
