import math

import numpy as np
import pytest
from monitored import build_metadata

from sensorpca.expectation.hours import HourAccumulator
from sensorpca.expectation.profile import Profile
from sensorpca.monitor.traffic.drop_cusum import FLOW, SPEED, DropCusum
from sensorpca.util.durations import MINUTE

# Of a channel whose mean absolute deviation is 12% of its baseline, with the floor of 4%.
RELATIVE_STD = math.hypot(0.12 * math.sqrt(math.pi / 2), 0.04)
INITIAL_AREA_STD = 0.1 * math.sqrt(math.pi / 2)


class Area:
    """A `DropCusum` on 5-minute ticks, with a constant profile."""

    def __init__(self, channels, baseline=100.0):
        channels = tuple(channels)
        self.baseline = baseline
        self.metadata = build_metadata(channels)
        self.cusum = DropCusum(channels=channels)
        self.is_quarantined = np.zeros(len(channels), bool)
        self.profile = Profile(5 * MINUTE, channels=channels)
        self.profile.mean[:] = baseline
        self.profile.deviation[:] = 0.12 * baseline
        self.profile.visit_count[:] = 3

    def add_ticks(self, ratios, tick_count=1):
        """Add ticks of `ratios` times the baseline. Returns the index of the first change."""
        accumulator = HourAccumulator(channels=self.metadata.channels)
        accumulator.tick_sums[:tick_count] = self.baseline * np.array(ratios)
        accumulator.tick_counts[:tick_count] = 1
        return self.cusum.update_until_change(
            range(tick_count), 48.0, accumulator, self.profile, self.metadata, self.is_quarantined
        )


def build_channels(detector_count, *measures):
    return [f"d{index}.{measure}" for index in range(detector_count) for measure in measures]


def compute_flow_z(ratio):
    return 2 * (1 - np.sqrt(ratio)) / RELATIVE_STD


def test_drop_z_uses_the_square_root_of_flows_and_the_log_of_speeds():
    area = Area(["a.count", "b.count", "c.speed", "d.occupancy", "e.count"])
    area.add_ticks([0.64, 1.21, 0.5, 0.5, 0])
    expected = np.array([0.4, -0.2, math.log(2), np.nan, np.nan]) / RELATIVE_STD
    np.testing.assert_allclose(area.cusum.channel_tests.drop_z, expected)


@pytest.mark.parametrize(("detector_count", "allowance"), [(1, 2), (7, 2 + 0.45 * math.log(1.4))])
def test_a_local_test_matches_a_scalar_cusum(detector_count, allowance):
    area = Area(build_channels(detector_count, "count"))
    evidence, is_active, change_count = 0.0, False, 0
    for ratio in np.random.default_rng(0).uniform(0.45, 1, 300):
        step = np.clip((compute_flow_z(ratio) - allowance) / 2, -0.5, 0.5)
        evidence = np.clip(evidence + step, 0, 1).round(12)
        is_changed = evidence == (0 if is_active else 1)
        is_active ^= is_changed
        change_count += is_changed
        assert area.add_ticks([ratio] + [1] * (detector_count - 1)) == (0 if is_changed else None)
        assert area.cusum.channel_tests.evidence[0] == pytest.approx(evidence)
        assert area.cusum.channel_tests.is_active[0] == is_active
    assert change_count > 10


@pytest.mark.parametrize("later_ratio", [1, np.nan])
def test_the_update_stops_at_the_tick_that_activates_or_ends_a_test(later_ratio):
    area = Area(["a.count"])
    assert area.add_ticks(0.2, tick_count=12) == 1
    assert area.cusum.channel_tests.tick_count[0] == 2
    assert area.add_ticks(0.2, tick_count=12) is None
    assert area.add_ticks(later_ratio, tick_count=12) == 1
    assert not area.cusum.channel_tests.is_active[0]


def test_quarantined_channels_and_those_with_few_visits_are_not_tested():
    area = Area(build_channels(3, "count"))
    area.is_quarantined[0] = True
    area.profile.visit_count[:, 1] = 2
    area.add_ticks(0.2, tick_count=12)
    assert area.cusum.channel_tests.evidence.tolist() == [0, 0, 1]


def test_the_drop_of_a_lane_is_limited_to_that_of_its_group():
    area = Area(["shifted-1.count", "shifted-2.count", "blocked-1.count", "blocked-2.count"])
    area.add_ticks([0.25, 2.25, 0.25, 0.64])
    # The sum of two unit variables with the correlation 0.5 has the variance 3.
    group_z = (compute_flow_z(0.25) + compute_flow_z(0.64)) / math.sqrt(3)
    expected = [0, compute_flow_z(2.25), group_z, compute_flow_z(0.64)]
    np.testing.assert_allclose(area.cusum.channel_tests.drop_z, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("baseline", "flow_ratio", "expected_minutes"),
    [(50.0, 1, 4 * (18 - 8)), (50.0, 0.59, 10), (100.0, 1, 10)],
    ids=["flowing street", "blocked street", "freeway"],
)
def test_only_a_queue_on_a_flowing_street_is_delayed(baseline, flow_ratio, expected_minutes):
    area = Area(build_channels(18, "speed", "count"), baseline)
    tick = area.add_ticks([0.2, flow_ratio] + [1] * 34, tick_count=12)
    assert 5 * (tick + 1) == expected_minutes and area.cusum.channel_tests.is_active[0]


@pytest.mark.parametrize(("measure", "column"), [("count", FLOW), ("speed", SPEED)])
def test_an_area_wide_drop_activates_no_local_test(measure, column):
    area = Area(build_channels(8, measure))
    assert area.add_ticks(0.3, tick_count=12) == 1
    assert np.flatnonzero(area.cusum.area_tests.is_active).tolist() == [column]
    assert not area.cusum.channel_tests.evidence.any()


def test_the_area_test_uses_the_log_ratio_of_clipped_sums():
    area = Area(build_channels(8, "count"))
    area.add_ticks([50] + [0.2] * 7)
    expected_z = -math.log((303 + 7 * 20) / 800) / INITIAL_AREA_STD
    assert area.cusum.area_tests.drop_z[FLOW] == pytest.approx(expected_z)


@pytest.mark.parametrize("ratios", [[0.3] * 7, [0.3] + [0] * 7], ids=["small", "mostly zero"])
def test_a_small_or_mostly_zero_area_has_no_area_test(ratios):
    area = Area(build_channels(len(ratios), "count"))
    area.add_ticks(ratios, tick_count=12)
    assert not area.cusum.area_tests.evidence.any()


def test_an_active_area_test_has_half_the_allowance_and_times_out_after_72_hours():
    area = Area(build_channels(8, "count"))
    area.add_ticks(0.3, tick_count=2)
    assert area.add_ticks(math.exp(-2.5 * INITIAL_AREA_STD), tick_count=12) is None
    assert [area.add_ticks(np.nan, tick_count=12) for _ in range(72)] == [None] * 71 + [11]
