"""Message delivery: irregular reporting by detectors, then loss, delay and duplication."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from .scenario import Scenario

_MIN_DELAY_MS = 2_000
_MAX_DELAY_INTERVALS = 5
_FAST_MESSAGES_PER_INTERVAL = 5


def simulate_delivery(
    scenario: Scenario, detectors: list[str], chunks: Iterable[pl.DataFrame]
) -> Iterator[pl.DataFrame]:
    """Convert chunks of regular messages to non-empty chunks as sent, ordered by `sent`."""
    loss_rng = scenario.create_rng("lost")
    delay_rng = scenario.create_rng("late")
    duplicate_rng = scenario.create_rng("repeats")
    reporting_model = ReportingModel(scenario, detectors)
    pending: list[pl.DataFrame] = []
    for chunk in chunks:
        if chunk.is_empty():
            continue
        chunk_end = chunk["sent"][-1]
        if not scenario.has_regular_reporting:
            chunk = reporting_model.resample_messages(chunk)
        if scenario.lost:
            chunk = chunk.filter(loss_rng.random(len(chunk)) >= scenario.lost)
        if scenario.late:
            chunk = _add_delays(chunk, scenario.late, delay_rng, scenario.interval)
        if scenario.repeats:
            duplicates = chunk.filter(duplicate_rng.random(len(chunk)) < scenario.repeats)
            chunk = pl.concat([chunk, _add_delays(duplicates, 1, duplicate_rng, scenario.interval)])
        if scenario.late or scenario.repeats or not scenario.has_regular_reporting:
            queued = pl.concat([*pending, chunk]).sort("sent", maintain_order=True)
            is_ready = queued["sent"] <= chunk_end
            chunk = queued.filter(is_ready)
            pending = [queued.filter(~is_ready)]
        if len(chunk):
            yield chunk
    yield from (remainder for remainder in pending if len(remainder))


def _add_delays(
    messages: pl.DataFrame, fraction: float, rng: np.random.Generator, interval: int
) -> pl.DataFrame:
    """Add a log-uniformly distributed delay to `sent`, for a random `fraction` of the messages."""
    is_delayed = rng.random(len(messages)) < fraction
    delay = np.zeros(len(messages), np.int64)
    max_to_min_ratio = _MAX_DELAY_INTERVALS * interval / _MIN_DELAY_MS
    delay[is_delayed] = _MIN_DELAY_MS * max_to_min_ratio ** rng.random(is_delayed.sum())
    return messages.with_columns(pl.col("sent") + pl.Series(delay))


class ReportingModel:
    """Each detector's reporting rate, phase, timestamp convention and running total."""

    def __init__(self, scenario: Scenario, detectors: list[str]) -> None:
        self._scenario = scenario
        self._rng = scenario.create_rng("stamps")
        rate_draw, phased_draw, phase = scenario.create_rng("senders").random((3, len(detectors)))
        self._index_by_detector = {name: index for index, name in enumerate(detectors)}
        self._is_fast = rate_draw < scenario.fast
        self._is_per_vehicle = 1 - rate_draw <= scenario.per_vehicle
        self._phase = np.where(phased_draw < scenario.phased, phase, 0)  # fraction of the period
        self._running_totals = np.zeros(len(detectors), np.int64)

    def resample_messages(self, regular: pl.DataFrame) -> pl.DataFrame:
        """Convert one message per detector and interval to the messages that detectors send."""
        scenario = self._scenario
        detector_indices = regular["detector"].replace_strict(self._index_by_detector).to_numpy()
        # Split each message into parts, and distribute its count evenly over them.
        vehicle_counts = regular["count"].to_numpy().clip(0)
        part_counts = np.where(self._is_fast[detector_indices], _FAST_MESSAGES_PER_INTERVAL, 1)
        part_counts = np.where(self._is_per_vehicle[detector_indices], vehicle_counts, part_counts)
        source_rows = np.repeat(np.arange(len(regular)), part_counts)
        message_count = len(source_rows)
        first_part_rows = np.repeat(part_counts.cumsum() - part_counts, part_counts)
        part_index = np.arange(message_count) - first_part_rows
        messages = regular[source_rows]
        detector_indices = detector_indices[source_rows]
        part_counts = part_counts[source_rows]
        count = messages["count"].to_numpy()
        count = count * (part_index + 1) // part_counts - count * part_index // part_counts

        period = scenario.interval / part_counts
        is_per_vehicle = self._is_per_vehicle[detector_indices]
        phase = np.where(
            is_per_vehicle, self._rng.random(message_count), self._phase[detector_indices]
        )
        start = messages["time"].to_numpy() + ((part_index + phase) * period).astype(np.int64)
        end = start + np.where(is_per_vehicle, 0, period).astype(np.int64)
        jitter = self._rng.integers(-scenario.jitter, scenario.jitter + 1, message_count)
        jitter *= ~is_per_vehicle
        if scenario.cumulative:
            cumulative_count = messages.with_columns(count=count).select(
                pl.col("count").cum_sum().over("detector")
            )["count"]
            chunk_totals = np.bincount(detector_indices, count, len(self._running_totals))
            count = self._running_totals[detector_indices] + cumulative_count.to_numpy()
            self._running_totals += chunk_totals.astype(np.int64)
        return messages.with_columns(
            sent=end + self._rng.integers(0, scenario.delay + 1, message_count),
            time=(end if scenario.stamp == "end" else start) + jitter,
            count=count,
        )
