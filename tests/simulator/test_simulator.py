import doctest
import re
from datetime import datetime
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from sensorpca_simulator import Scenario, Simulation
from sensorpca_simulator import scenario as scenario_module
from sensorpca_simulator import simulation as simulation_module
from sensorpca_simulator.traffic import compute_bounded_cumsum

HOUR = 3_600_000
KEY_COLUMNS = ["time", "detector"]
MEASURES = ["count", "occupancy", "speed"]
ALL_EPISODES = {"dropouts": 4, "faults": 7, "incidents": 3, "reroutings": 1}


@cache
def simulate_messages(**settings):
    return pl.concat(Simulation(Scenario(**settings)).messages())


def to_matrix(messages, column="count"):
    """Reshape a column of ordered, complete messages to (intervals, detectors)."""
    return messages[column].to_numpy().reshape(-1, messages["detector"].n_unique())


def sum_approach_counts(messages, approach):
    lanes = messages.filter(pl.col("detector").str.starts_with(approach))
    return to_matrix(lanes).sum(axis=1)


def iter_episodes(**settings):
    """Yield each opening event, its detectors, and an expression that selects its period."""
    truth = Simulation(Scenario(**settings)).truth()
    end_times = {
        event["incident"]: parse_timestamp(event["time"])
        for event in truth
        if event["state"] == "closed"
    }
    for event in truth:
        if event["state"] == "open":
            start_time = parse_timestamp(event["since"])
            end_time = end_times.get(event["incident"], 2**62)
            in_period = pl.col("time").is_between(start_time, end_time, closed="left")
            yield event, sorted({channel.split(".")[0] for channel in event["channels"]}), in_period


def parse_timestamp(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize("module", [scenario_module, simulation_module])
def test_docstring_examples_pass(module):
    results = doctest.testmod(module)
    assert results.attempted > 0
    assert results.failed == 0


def test_output_is_deterministic_for_a_seed():
    settings = {"days": 2, "late": 0.1, "lost": 0.1, "repeats": 0.1, **ALL_EPISODES}
    simulation = Simulation(Scenario(**settings))
    for _ in range(2):
        assert_frame_equal(pl.concat(simulation.messages()), simulate_messages(**settings))
    assert simulation.truth() == Simulation(Scenario(**settings)).truth()
    assert not simulate_messages(days=2, seed=1).equals(simulate_messages(days=2))


def test_traffic_and_frozen_readings_are_independent_of_chunk_size(monkeypatch):
    settings = {"days": 1, "interval": 60_000, "incidents": 2, "reroutings": 1, "faults": 7}
    expected = simulate_messages(**settings)
    monkeypatch.setattr(simulation_module, "_CELLS_PER_CHUNK", 2_000)
    actual = pl.concat(Simulation(Scenario(**settings)).messages())
    with_random_faults = [
        detectors[0]
        for event, detectors, _ in iter_episodes(**settings)
        if event["cause"] in ("gain", "chatter")
    ]
    is_comparable = ~pl.col("detector").is_in(with_random_faults)
    assert_frame_equal(actual.filter(is_comparable), expected.filter(is_comparable))


@pytest.mark.parametrize(
    ("detector_count", "interval", "days"),
    [(1, 20_000, 1), (2, HOUR, 7), (13, 70_000, 1), (48, 900_000, 7), (10_001, HOUR, 0.5)],
)
def test_fault_free_messages_are_complete_and_in_range(detector_count, interval, days):
    start = 1_704_672_000_123
    scenario = Scenario(detectors=detector_count, interval=interval, days=days, start=start)
    simulation = Simulation(scenario)
    chunks = list(simulation.messages())
    messages = pl.concat(chunks)
    assert simulation.truth() == []
    assert max(map(len, chunks)) <= 100_000
    assert len(set(simulation.detectors)) == detector_count
    assert all(re.fullmatch(r"J\d{3,}_[NESW]\d", name) for name in simulation.detectors)
    assert messages.columns == ["sent", *KEY_COLUMNS, *MEASURES]
    assert messages.dtypes == [pl.Int64, pl.Int64, pl.String, pl.Int64, pl.Float64, pl.Float64]

    interval_count = round(days * 24 * HOUR / interval)
    expected_times = (start // interval + np.arange(interval_count)) * interval
    assert (to_matrix(messages, "time") == expected_times[:, None]).all()
    assert messages["detector"].to_list() == list(simulation.detectors) * interval_count
    assert (messages["sent"] == messages["time"] + interval).all()
    assert messages["count"].is_between(0, 2400 * interval / HOUR).all()
    assert messages["occupancy"].is_between(0, 100).all()
    assert messages["speed"].is_between(0.1, 120).all()
    assert (messages["speed"].is_null() == (messages["count"] == 0)).all()


def test_traffic_volume_is_independent_of_interval():
    fine = to_matrix(simulate_messages(days=1, interval=20_000))
    coarse = to_matrix(simulate_messages(days=1, interval=HOUR))
    assert fine.sum() == pytest.approx(coarse.sum(), rel=0.01)
    assert np.corrcoef(fine.reshape(24, 180, -1).sum(axis=1).ravel(), coarse.ravel())[0, 1] > 0.99


@pytest.mark.parametrize(("upstream", "downstream"), [("J002_N", "J003_N"), ("J003_S", "J002_S")])
def test_downstream_counts_lag_upstream_counts(upstream, downstream):
    messages = simulate_messages(days=1, interval=20_000)

    def compute_detrended_counts(approach):
        counts = sum_approach_counts(messages, approach)
        return counts - np.convolve(counts, np.ones(45) / 45, "same")

    upstream_counts = compute_detrended_counts(upstream)
    downstream_counts = compute_detrended_counts(downstream)
    correlation = {
        20 * lag: np.corrcoef(np.roll(upstream_counts, lag), downstream_counts)[0, 1]
        for lag in range(-9, 10)
    }
    delay_seconds = max(correlation, key=correlation.get)
    assert 40 <= delay_seconds <= 120
    assert correlation[delay_seconds] > 0.12 > correlation[0]


def test_demand_has_weekday_peaks_and_low_night_flow():
    messages = simulate_messages()
    inbound = sum_approach_counts(messages, "J002_N").reshape(14, 24, 12).sum(axis=2)
    outbound = sum_approach_counts(messages, "J002_S").reshape(14, 24, 12).sum(axis=2)
    assert set(inbound[:5].argmax(axis=1)) <= {7, 8}
    assert set(outbound[:5].argmax(axis=1)) <= {16, 17}
    assert inbound[5:7, 7].max() < 0.5 * inbound[:5, 7].min()
    assert inbound[:, 3].max() < 0.15 * inbound[:5, 7].min()
    daily_totals = inbound[[0, 1, 2, 3, 7, 8, 9, 10]].sum(axis=1)
    assert 3 * daily_totals.mean() ** 0.5 < daily_totals.std() < 0.15 * daily_totals.mean()
    night_counts = to_matrix(messages).reshape(14, 24, 12, -1)[:, 2:4]
    assert (night_counts == 0).mean(axis=(0, 1, 2)).max() > 0.9


def test_peaks_follow_local_time_across_a_dst_transition():
    start = parse_timestamp("2024-03-25T00:00Z")  # Berlin moves from UTC+1 to UTC+2 on the 31st
    messages = simulate_messages(start=start, timezone="Europe/Berlin", interval=900_000, days=12)
    counts = sum_approach_counts(messages, "J001_N").reshape(12, 96)
    winter_profile = counts[0:5].mean(axis=0)
    summer_profile = counts[7:12].mean(axis=0)
    utc_counts = sum_approach_counts(simulate_messages(), "J001_N").reshape(14, 96, 3)
    utc_profile = utc_counts[:5].sum(axis=2).mean(axis=0)
    quarter_hour_shifts = [
        np.argmax([np.roll(profile, shift) @ utc_profile for shift in range(16)])
        for profile in (winter_profile, summer_profile)
    ]
    assert quarter_hour_shifts == [4, 8]


def test_fundamental_diagram_has_free_flow_and_congested_branches():
    messages = simulate_messages().filter(pl.col("count") > 10)
    count, occupancy, speed = (messages[measure].to_numpy() for measure in MEASURES)
    vehicle_length_metres = 10 * occupancy * speed / (12 * count)
    assert np.percentile(vehicle_length_metres, [1, 99]) == pytest.approx(6.5, rel=0.1)
    is_free_flow = occupancy < 8
    is_congested = occupancy > 60
    assert np.corrcoef(count[is_free_flow], occupancy[is_free_flow])[0, 1] > 0.8
    assert np.corrcoef(count[is_congested], occupancy[is_congested])[0, 1] < -0.3
    assert speed[is_congested].max() < 15 < 30 < np.percentile(speed[is_free_flow], 1)

    congested = messages.filter(is_congested)
    assert 0 < congested["detector"].n_unique() <= 12
    days = (congested["time"] - Scenario().start) // (24 * HOUR)
    assert days.n_unique() >= 5
    assert (days % 7).max() < 5


def test_bounded_cumsum_matches_sequential_loop():
    increments = np.random.default_rng(0).normal(0, 3, (101, 3))
    initial = np.array([0.0, 2, 9])
    limit = np.array([4, 10, 30])
    sums = compute_bounded_cumsum(initial, increments, limit)
    expected = initial
    for increment, actual in zip(increments, sums, strict=True):
        expected = np.clip(expected + increment, 0, limit)
        assert actual == pytest.approx(expected)


def test_faults_change_exactly_the_readings_in_the_ground_truth():
    joined = simulate_messages(faults=7).join(simulate_messages(), on=KEY_COLUMNS, suffix="_clean")
    is_changed = {
        measure: pl.col(measure).ne_missing(pl.col(f"{measure}_clean")) for measure in MEASURES
    }
    unaffected = joined
    causes = set()
    for event, (detector,), in_period in iter_episodes(faults=7):
        is_affected = in_period & (pl.col("detector") == detector)
        rows = joined.filter(is_affected)
        unaffected = unaffected.filter(~is_affected)
        for channel in event["channels"]:
            assert len(rows.filter(is_changed[channel.split(".")[1]])) > 0.3 * len(rows)
        added_count = rows["count"] - rows["count_clean"]
        readings = rows[MEASURES].unique().rows()
        ratio = rows["count"].sum() / rows["count_clean"].sum()
        assert {
            "zero": readings == [(0, 0, None)],
            "stuck": readings == [(0, 100, None)],
            "sentinel": readings == [(-1, -1, -1)],
            "frozen": readings == [rows.select(pl.col("^.*_clean$")).row(0)[1:]],
            "gain": min(abs(ratio - 0.6), abs(ratio - 1.5)) < 0.03,
            "offset": added_count.min() == added_count.max() > 0,
            "chatter": added_count.min() >= 0 and added_count.std() > 0.5 * added_count.mean() > 0,
        }[event["cause"]], event
        causes.add(event["cause"])
    assert len(causes) == 7
    assert unaffected.filter(pl.any_horizontal(is_changed.values())).is_empty()


def test_dropouts_remove_exactly_the_messages_in_the_ground_truth():
    expected = simulate_messages()
    all_detectors = expected["detector"].unique()
    kinds = []
    for event, detectors, in_period in iter_episodes(dropouts=4):
        expected = expected.filter(~(in_period & pl.col("detector").is_in(detectors)))
        if event["kind"] == "feed":
            junction = detectors[0][:4]
            assert set(detectors) == {name for name in all_detectors if name[:4] == junction}
        else:
            assert len(detectors) == 1
        kinds.append(event["kind"])
    assert sorted(kinds) == ["detector", "detector", "feed", "feed"]
    assert_frame_equal(simulate_messages(dropouts=4), expected)


@pytest.mark.parametrize("interval", [20_000, 300_000, HOUR])
def test_incident_causes_upstream_queue_and_reduces_downstream_flow(interval):
    settings = {"days": 2, "interval": interval}
    [(event, detectors, in_period)] = iter_episodes(incidents=1, **settings)
    messages = simulate_messages(incidents=1, **settings)
    baseline = simulate_messages(**settings)
    junction, side = re.match(r"J(\d+)_(.)", event["message"]).groups()
    direction = {"N": 1, "S": -1}[side]
    upstream, blocked, downstream = (
        f"J{int(junction) + offset * direction:03}_{side}" for offset in (-1, 0, 1)
    )
    assert {name[:-1] for name in detectors} == {upstream, blocked, downstream}
    for approach in (upstream, blocked):
        is_selected = in_period & pl.col("detector").str.starts_with(approach)
        assert messages.filter(is_selected)["occupancy"].mean() > 40
    for approach, max_ratio in ((blocked, 0.45), (downstream, 0.7)):
        count = sum_approach_counts(messages.filter(in_period), approach).sum()
        baseline_count = sum_approach_counts(baseline.filter(in_period), approach).sum()
        assert count < max_ratio * baseline_count
    onset_time = parse_timestamp(event["since"])
    is_unaffected = ~pl.col("time").is_between(onset_time, onset_time + 5 * HOUR, closed="left")
    is_unaffected |= pl.col("detector").str.contains("_[SE]" if side == "N" else "_[NW]")
    assert_frame_equal(messages.filter(is_unaffected), baseline.filter(is_unaffected))


def test_rerouting_permanently_changes_the_correlation_structure():
    settings = {"days": 28, "interval": HOUR}
    [(event, detectors, in_period)] = iter_episodes(reroutings=1, **settings)
    messages = simulate_messages(reroutings=1, **settings)
    baseline = simulate_messages(**settings)
    assert event["kind"] == "drift"
    assert_frame_equal(messages.filter(~in_period), baseline.filter(~in_period))
    rerouted_counts = to_matrix(messages.filter(in_period))
    baseline_counts = to_matrix(baseline.filter(in_period))
    is_listed = np.isin(baseline["detector"][:48], detectors)
    change = abs(rerouted_counts[-24:].sum(axis=0) / baseline_counts[-24:].sum(axis=0) - 1)
    assert change[is_listed].min() > 0.1
    assert np.median(change[~is_listed]) < 0.05

    training_counts = to_matrix(baseline.filter(~in_period))
    mean = training_counts.mean(axis=0)
    std = training_counts.std(axis=0)
    components = np.linalg.svd((training_counts - mean) / std, full_matrices=False).Vh[:5]
    residual_projector = np.eye(48) - components.T @ components
    rerouted_error, baseline_error = (
        np.square((counts - mean) / std @ residual_projector).mean()
        for counts in (rerouted_counts, baseline_counts)
    )
    assert rerouted_error > 3 * baseline_error
    assert abs(np.corrcoef(rerouted_counts.T) - np.corrcoef(baseline_counts.T)).max() > 0.1


def test_loss_delay_and_duplication_rates_match_the_scenario():
    baseline = simulate_messages()
    messages = simulate_messages(lost=0.05, late=0.1, repeats=0.02)
    deduplicated = messages.unique(KEY_COLUMNS, keep="first", maintain_order=True)
    assert messages["sent"].is_sorted()
    assert len(deduplicated) / len(baseline) == pytest.approx(0.95, abs=0.003)
    assert len(messages) / len(deduplicated) == pytest.approx(1.02, abs=0.003)
    altered = messages.join(baseline, on=KEY_COLUMNS + MEASURES, how="anti", nulls_equal=True)
    assert altered.is_empty()
    delay = (deduplicated["sent"] - deduplicated["time"]).to_numpy() - 300_000
    assert (delay != 0).mean() == pytest.approx(0.1, abs=0.003)
    assert 0 < delay[delay != 0].min() < 5_000 < 4 * 300_000 < delay.max() <= 5 * 300_000
    assert_frame_equal(
        simulate_messages(late=1).drop("sent").sort(KEY_COLUMNS),
        baseline.drop("sent").sort(KEY_COLUMNS),
    )
    assert list(Simulation(Scenario(days=1, lost=1, late=0.5)).messages()) == []


@pytest.mark.parametrize(("days", "lead_in_days"), [(3, 1), (90, 14)])
def test_ground_truth_is_sorted_after_the_lead_in_and_without_overlap(days, lead_in_days):
    scenario = Scenario(12, days, timezone="Asia/Kolkata", **{**ALL_EPISODES, "faults": 60})
    truth = Simulation(scenario).truth()
    times = [parse_timestamp(event["time"]) - scenario.start for event in truth]
    assert times == sorted(times)
    assert lead_in_days * 24 * HOUR <= times[0] < (lead_in_days + 6) * 24 * HOUR
    assert times[-1] < days * 24 * HOUR
    assert len({event["incident"] for event in truth}) == 68
    faulty_detectors = set()
    for event in truth:
        assert " ".join(event) == (
            "incident state kind cause severity area since time channels message"
        )
        assert event["time"].endswith("+05:30")
        if event["kind"] in ("detector", "feed"):
            detectors = {channel.split(".")[0] for channel in event["channels"]}
            if event["state"] == "open":
                assert not detectors & faulty_detectors
            else:
                assert detectors <= faulty_detectors
            faulty_detectors ^= detectors


@pytest.mark.parametrize(
    "settings",
    [
        {"detectors": 0},
        {"detectors": 2.5},
        {"days": float("nan")},
        {"days": 0},
        {"seed": -1},
        {"interval": 0},
        {"start": "Monday"},
        {"timezone": "Europe/Nowhere"},
        {"dropouts": -1},
        {"late": 1.5},
        {"reroutings": 1, "detectors": 4},
        {"incidents": 1, "days": 1 / 288},
        {"faults": 50, "detectors": 1, "days": 0.1},
    ],
)
def test_invalid_scenario_error_names_the_field(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} "):
        Simulation(Scenario(**settings))
