import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MONDAY

from sensorpca.stream.assembly.assembler import MAX_BUFFERED_READINGS, Assembler
from sensorpca.stream.assembly.watermark import TimingSettings, Watermark
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND

INTERVAL = 5 * MINUTE
DETECTORS = [f"D{index}" for index in range(7)]


class AssemblerDriver:
    """An assembler with a simulated server clock, which is a year ahead for a is_backlog."""

    def __init__(
        self,
        is_backlog=False,
        period=None,
        wait_for_late=90 * SECOND,
        max_buffered_count=MAX_BUFFERED_READINGS,
    ):
        timing = TimingSettings(INTERVAL, period, wait_for_late, HOUR)
        self.assembler = Assembler(Watermark.from_timing(timing), max_buffered_count)
        self.now = MONDAY + 365 * DAY * is_backlog
        self.listening_time = 0
        self.is_backlog = is_backlog

    def advance_clock(self, duration):
        for _ in range(duration // (10 * SECOND)):
            self.now += 10 * SECOND
            self.listening_time += 10 * SECOND
            self.assembler.close_timed_out(self.listening_time)

    def send_readings(self, interval_index, detectors=DETECTORS, shift=0, value=1.0):
        for detector in detectors:
            reading = (
                MONDAY + round(interval_index * INTERVAL) + shift,
                f"{detector}.count",
                value,
            )
            self.assembler.add_readings([reading], self.now, self.listening_time)
            self.assembler.close_timed_out(self.listening_time)

    def send_intervals(self, interval_indices, detectors=DETECTORS):
        for interval_index in interval_indices:
            self.advance_clock(0 if self.is_backlog else INTERVAL)
            self.send_readings(interval_index, detectors)

    @property
    def closed_count(self):
        return max(self.assembler.watermark.closed_until - MONDAY, 0) // INTERVAL

    def get_nonzero_counts(self):
        return {
            outcome: count
            for outcome, count in self.assembler.get_reading_counts().as_dict().items()
            if count
        }


def test_live_interval_closes_after_wait_for_late():
    driver = AssemblerDriver()
    driver.send_intervals([0], DETECTORS[:5])
    driver.advance_clock(80 * SECOND)
    driver.send_readings(0, ["D5"])
    assert driver.closed_count == 0
    driver.advance_clock(10 * SECOND)
    driver.send_readings(0, ["D6"])
    assert (driver.closed_count, driver.get_nonzero_counts()) == (
        1,
        {"read": 7, "used": 6, "late": 1},
    )


def test_duplicate_keeps_first_value():
    driver = AssemblerDriver(is_backlog=True)
    driver.send_readings(0, ["D0"], value=3)
    driver.send_readings(0, ["D0"], value=4)
    driver.send_readings(1, ["D0"])
    assert driver.assembler.pop_closed_readings(("D0.count",)).values.tolist() == [3]
    assert driver.get_nonzero_counts() == {"read": 3, "used": 2, "duplicate": 1}


def test_server_clock_does_not_close_backlog_early():
    driver = AssemblerDriver(is_backlog=True)
    for interval_index in range(5):
        driver.send_readings(interval_index, DETECTORS[:5])
        driver.advance_clock(10 * MINUTE)
        driver.send_readings(interval_index, DETECTORS[5:])
    assert (driver.closed_count, driver.get_nonzero_counts()) == (4, {"read": 35, "used": 35})
    driver.advance_clock(3 * HOUR)
    assert driver.closed_count == 5


def test_backlog_after_disconnect_is_not_late():
    driver = AssemblerDriver()
    driver.send_intervals(range(3))
    driver.now += 3 * HOUR  # disconnected, so not listening_time
    driver.advance_clock(10 * SECOND)
    for interval_index in range(3, 39):
        driver.send_readings(interval_index)
    assert driver.get_nonzero_counts() == {"read": 273, "used": 273}


@pytest.mark.parametrize("is_backlog", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("shift", [-30 * 365 * DAY, -3 * DAY, -20 * MINUTE, HOUR, 30 * DAY])
def test_single_wrong_clock_does_not_affect_watermark(is_backlog, is_first, shift):
    driver = AssemblerDriver(is_backlog)
    for interval_index in range(20):
        driver.advance_clock(0 if is_backlog else INTERVAL)
        for detector in sorted(["wrong", *DETECTORS], reverse=is_first):
            driver.send_readings(interval_index, [detector], shift if detector == "wrong" else 0)
    readings = driver.assembler.pop_closed_readings(driver.assembler.refresh_channels())
    is_correct_clock = readings.columns < 7
    assert driver.closed_count == 19
    assert is_correct_clock.sum() == 19 * 7
    assert readings.times.min() == MONDAY
    assert driver.get_nonzero_counts()["read"] == 160


def test_silent_live_feed_closes_blind_intervals():
    driver = AssemblerDriver()
    driver.send_intervals(range(3))
    driver.advance_clock(3 * HOUR)
    assert driver.closed_count == 3 + 24
    driver.send_intervals([39, 40])
    assert driver.get_nonzero_counts() == {"read": 35, "used": 35}


def test_watermark_advances_when_majority_is_silent():
    driver = AssemblerDriver()
    driver.send_intervals(range(3))
    driver.send_intervals(range(3, 20), DETECTORS[:2])
    assert driver.closed_count == 19
    assert driver.get_nonzero_counts() == {"read": 55, "used": 55}


def test_buffered_count_is_bounded():
    driver = AssemblerDriver(is_backlog=True, max_buffered_count=50)
    driver.send_intervals(range(2))
    driver.send_intervals(range(2, 100), ["D0"])
    assert driver.closed_count == 99
    for interval_index in range(1000, 500, -1):
        driver.send_readings(
            interval_index, [f"ahead{interval_index % 2}"] if interval_index > 998 else ["ahead0"]
        )
        assert driver.assembler.buffered_count <= 100


@pytest.mark.parametrize("period", [None, 20 * SECOND])
def test_sub_interval_readings_do_not_close_interval(period):
    driver = AssemblerDriver(period=period)
    for step in range(45):
        driver.advance_clock(20 * SECOND)
        driver.send_readings(step / 15)
    assert (driver.closed_count, driver.get_nonzero_counts()) == (2, {"read": 315, "used": 315})


def test_sparse_first_interval_counts_as_late():
    driver = AssemblerDriver(is_backlog=True)
    driver.send_readings(0, DETECTORS[5:])
    driver.send_intervals([1, 2])
    assert driver.get_nonzero_counts() == {"read": 16, "used": 14, "late": 2}


def test_zero_wait_for_late_accepts_ordered_backlog():
    driver = AssemblerDriver(is_backlog=True, wait_for_late=0)
    driver.send_intervals(range(5))
    assert driver.get_nonzero_counts() == {"read": 35, "used": 35}


@given(st.integers(0, 10**6))
def test_reordering_within_wait_for_late_drops_nothing(seed):
    driver = AssemblerDriver(is_backlog=True, wait_for_late=3 * INTERVAL)
    rng = np.random.default_rng(seed)
    driver.send_readings(0)
    messages = [
        (interval_index, detector) for interval_index in range(1, 15) for detector in DETECTORS
    ] * 2
    for index in np.argsort([interval_index + rng.uniform(0, 3) for interval_index, _ in messages]):
        interval_index, detector = messages[index]
        driver.send_readings(interval_index, [detector])
    assert driver.get_nonzero_counts()["used"] == 105
    assert driver.get_nonzero_counts()["read"] == 203
