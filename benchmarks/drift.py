"""Measures drift detection: a permanent loss of explained variance, and time-shifted patterns.

Takes a log of a month or more. Without one, it uses simulated traffic.
"""

from typing import NamedTuple

import injection
import numpy as np
from common import (
    Dataset,
    compute_channel_stds,
    create_parser,
    get_weekday,
    load_dataset,
    simulate_dataset,
)
from outcomes import compute_detection_delay, format_fraction, iter_opening_events
from scipy.optimize import brentq
from threadpoolctl import threadpool_limits

from sensorpca.monitor.incidents import Event
from sensorpca.stream.results import Output, Results
from sensorpca.util.durations import DAY, HOUR, MINUTE

EXPLAINED_VARIANCE_LOSS = 0.06
OBSERVATION_DAYS = 21  # after the end of the ramp


class VarianceLossResult(NamedTuple):
    ramp_weeks: int  # 0 is a step change
    component_count: int
    noise_strength: float  # in each channel's standard deviations
    delay_days: float  # from the end of the ramp to the event; negative if it opened during it
    event: Event | None
    baseline_events: list[Event]  # drift of the unmodified log in that period; not a detection


class PatternShiftResult(NamedTuple):
    start_time: int
    delay_hours: float
    precision: float  # the fraction of the event's channels that were shifted


def compute_reference_explained(values, days, component_count):
    """Fit a NumPy PCA on even days, and return its explained variance on odd working days."""
    standardised = (values - np.nanmean(values, axis=0)) / compute_channel_stds(values)
    imputed = np.nan_to_num(standardised)
    train = imputed[days % 2 == 0]
    is_held_out = (days % 2 == 1) & (get_weekday(days * DAY) < 5)
    loadings = np.linalg.eigh(train.T @ train).eigenvectors[:, -component_count:]
    residuals = standardised[is_held_out] - imputed[is_held_out] @ loadings @ loadings.T
    return 1 - np.nansum(residuals**2) / np.nansum(standardised[is_held_out] ** 2)


def solve_noise_strength(dataset: Dataset, rows, component_count):
    """Find the strength that lowers these rows' explained variance by `EXPLAINED_VARIANCE_LOSS`."""
    values = dataset.table.values[rows]
    is_present = ~np.isnan(values)
    row_mask = is_present.sum(axis=1) > is_present.sum(axis=1).max() / 2
    column_mask = injection.mask_working_channels(values)
    column_mask &= is_present[row_mask].mean(axis=0) > 0.8
    days = dataset.to_local_times()[rows][row_mask] // DAY

    def compute_explained(strength):
        noisy = injection.add_noise(dataset, rows, strength)[row_mask][:, column_mask]
        return compute_reference_explained(noisy, days, component_count)

    with threadpool_limits(1):
        target = compute_explained(0) - EXPLAINED_VARIANCE_LOSS
        return brentq(lambda strength: compute_explained(strength) - target, 0, 1.5, xtol=0.002)


def run_variance_loss_trials(
    dataset: Dataset, ramp_weeks=(0, 4, 12), start_day=None, seed=0
) -> list[VarianceLossResult]:
    """Ramp noise up from `start_day` and hold it, for each of `ramp_weeks` that fits in the log.

    The noise variance rises linearly, until it costs `EXPLAINED_VARIANCE_LOSS` at the reducer's
    component count on that day. `start_day` defaults to 35, or earlier to leave two weeks.
    """
    if start_day is None:
        start_day = min(35, int(dataset.duration_days) - 15)
    ramp_weeks = [
        weeks for weeks in ramp_weeks if start_day + 7 * weeks + 14 <= dataset.duration_days
    ]
    times = dataset.table.times
    (trial,) = dataset.iter_trials([injection.find_first_row_of_day(dataset, start_day)])
    baseline_outputs = list(trial.run_reducer(7 * max(ramp_weeks) + OBSERVATION_DAYS))
    component_count = next(
        output.virtual.shape[1]
        for output in baseline_outputs
        if isinstance(output, Results) and output.basis
    )
    baseline_events = list(iter_opening_events(baseline_outputs, "drift"))
    results = []
    for weeks in ramp_weeks:
        ramp_end = trial.start_time + 7 * weeks * DAY
        days = 7 * weeks + OBSERVATION_DAYS
        observation_rows = dataset.get_row_slice(
            int(times.searchsorted(ramp_end)), OBSERVATION_DAYS
        )
        strength = solve_noise_strength(dataset, observation_rows, component_count)
        rows = dataset.get_row_slice(trial.start_row, days)
        progress = (times[rows] - trial.start_time + 1) / (ramp_end - trial.start_time + 1)
        values = dataset.table.values.copy()
        values[rows] = injection.add_noise(
            dataset, rows, strength * progress.clip(max=1)[:, None] ** 0.5, seed
        )
        detections = (
            event
            for event in iter_opening_events(trial.run_reducer(days, values), "drift")
            if all(abs(event.time - other.time) > 3 * DAY for other in baseline_events)
        )
        detection = next(detections, None)
        trial_end = trial.start_time + days * DAY
        results.append(
            VarianceLossResult(
                ramp_weeks=weeks,
                component_count=component_count,
                noise_strength=strength,
                delay_days=(detection.time - ramp_end) / DAY if detection else np.inf,
                event=detection,
                baseline_events=[event for event in baseline_events if event.time <= trial_end],
            )
        )
    return results


def run_pattern_shift_trials(dataset: Dataset, trial_count=6, seed=0) -> list[PatternShiftResult]:
    """Delay a fifth of the channels by three hours, from a random time on."""
    rng = np.random.default_rng(seed)
    results = []
    for trial in dataset.iter_trials(injection.sample_trial_rows(dataset, rng, trial_count)):
        values, shifted = injection.inject_time_lag(dataset, rng, trial.start_row)
        events = [
            event
            for event in iter_opening_events(trial.run_reducer(1.5, values), "drift")
            if event.time > trial.start_time
        ]
        reported = events[0].channels if events else ()
        precision = len(shifted & set(reported)) / len(reported) if reported else np.nan
        delay_hours = compute_detection_delay(events, trial.start_time) / HOUR
        results.append(PatternShiftResult(trial.start_time, delay_hours, precision))
    return results


def print_variance_losses(title, results: list[VarianceLossResult]):
    for result in results:
        print(
            f"loss over {result.ramp_weeks:2} weeks, {title} count {result.component_count},"
            f" noise {result.noise_strength:.2f}: drift after {result.delay_days:.1f} days"
            f" ({result.event and result.event.cause});"
            f" {len(result.baseline_events)} in the unchanged log"
        )


def print_pattern_shifts(results: list[PatternShiftResult]):
    detected = [result for result in results if result.delay_hours <= 24]
    delays = " ".join(f"{result.delay_hours:.0f}" for result in results)
    precision = np.median([result.precision for result in detected]) if detected else np.nan
    print(
        f"shifts that are drift within 24 h: {format_fraction(len(detected), len(results))},"
        f" after {delays} h, with {precision:.0%} of the named channels right"
    )


def print_baseline_drifts(dataset: Dataset, outputs: list[Output]):
    drifts = [
        f"{dataset.format_time(event.time)} {event.cause}"
        for event in iter_opening_events(outputs, "drift")
    ]
    rate = len(drifts) / dataset.duration_days * 61
    print(f"unchanged: {rate:.2f} drifts in two months {drifts}")


def main():
    parser = create_parser(__doc__, log_nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--day", type=int, help="of the log, on which the loss begins")
    arguments = parser.parse_args()
    seed = arguments.seed
    if arguments.log:
        dataset = load_dataset(arguments)
    else:
        # 140 days hold the longest ramp and its observation period.
        dataset, _ = simulate_dataset(
            arguments.set, detectors=120, interval=15 * MINUTE, days=140, seed=seed
        )
    print_baseline_drifts(dataset, dataset.run_reducer())
    print_pattern_shifts(run_pattern_shift_trials(dataset, seed=seed))
    default_results = run_variance_loss_trials(dataset, start_day=arguments.day, seed=seed)
    print_variance_losses("default", default_results)
    fixed_dataset = dataset.with_settings("model", components=default_results[0].component_count)
    fixed_results = run_variance_loss_trials(fixed_dataset, start_day=arguments.day, seed=seed)
    print_variance_losses("fixed", fixed_results)


if __name__ == "__main__":
    main()
