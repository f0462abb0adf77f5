from concurrent.futures import Future

from sensorpca.daemon.storage_alert import StorageAlert
from sensorpca.util.durations import HOUR, MINUTE, SECOND


class FakeDestination:
    name = "URL 1"

    def __init__(self, failure=None):
        self.failure = failure
        self.tones = []

    def send_in_background(self, message):
        self.tones.append(message.notify_type)
        future = Future()
        future.set_result(self.failure)
        return future


def run_steps(alert, start, end, is_full):
    for now in range(start, end, 2 * SECOND):
        if is_full(now):
            alert.record_error("cannot write", now)
        else:
            alert.record_success(now)


def test_outage_alert_is_sent_once_and_failed_deliveries_are_retried():
    working = FakeDestination()
    failing = FakeDestination("status 500")
    alert = StorageAlert([working, failing], "UTC")
    run_steps(alert, 0, MINUTE, is_full=lambda _: True)
    assert (working.tones, failing.tones) == (["failure"], ["failure"] * 3)  # at 0, 10 and 40 s
    failing.failure = None
    run_steps(alert, MINUTE, HOUR, is_full=lambda _: False)
    assert working.tones == ["failure", "success"] and failing.tones[3:] == ["success"]


def test_repeated_outages_are_rate_limited():
    alert = StorageAlert([destination := FakeDestination()], "UTC")
    run_steps(alert, 0, 5 * HOUR, is_full=lambda now: now % (5 * MINUTE) == 0)
    assert destination.tones == ["failure", "success"] * 2 + ["failure"]
