"""Alerts about an unwritable store. The delivery state is in memory, since the disk is full."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from sensorpca.daemon.notifier import SEND_TIMEOUT_SECONDS, get_retry_delay
from sensorpca.notify import texts
from sensorpca.notify.destinations import Destination, Notification
from sensorpca.store.health import get_wall_time
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND

log = logging.getLogger(__name__)

# The time without a write error that ends an outage. It triples with each further outage within a
# day, so that a disk that is nearly full cannot flood the destinations.
_MIN_RECOVERY_DELAY = MINUTE
_MAX_RECOVERY_DELAY = 6 * HOUR


@dataclass
class _Delivery:
    """The delivery of the latest message to one destination."""

    destination: Destination
    message: Notification | None = None  # None once it is delivered
    attempt_count: int = 0
    attempt_time: int = 0
    attempt: tuple[Notification, Future[str | None]] | None = None


class StorageAlert:
    """Every `now` is in milliseconds on a monotonic clock."""

    def __init__(self, destinations: Sequence[Destination], timezone: str) -> None:
        self._deliveries = [_Delivery(destination) for destination in destinations]
        self._timezone = timezone
        self._outage_start: int | None = None  # in epoch milliseconds; None without an outage
        self._last_error_time: int | None = None
        self._recovery_delay = _MIN_RECOVERY_DELAY

    def record_error(self, reason: str, now: int) -> None:
        if self._outage_start is None:
            is_repeat = self._last_error_time is not None and now - self._last_error_time < DAY
            longer_delay = min(3 * self._recovery_delay, _MAX_RECOVERY_DELAY)
            self._recovery_delay = longer_delay if is_repeat else _MIN_RECOVERY_DELAY
            self._outage_start = get_wall_time()
            self._set_message(texts.build_storage_alert(reason))
        self._last_error_time = now
        self._send_pending(now)

    def record_success(self, now: int) -> None:
        """Call after each step of the daemon's loop. It never waits for a destination."""
        if self._last_error_time is None:
            return
        if self._outage_start is not None and now - self._last_error_time >= self._recovery_delay:
            end = get_wall_time() - (now - self._last_error_time)
            self._set_message(texts.build_storage_recovery(self._outage_start, end, self._timezone))
            self._outage_start = None
        self._send_pending(now)

    def _set_message(self, message: Notification) -> None:
        for delivery in self._deliveries:
            delivery.message = message
            delivery.attempt_count = 0

    def _send_pending(self, now: int) -> None:
        for delivery in self._deliveries:
            _collect_result(delivery, now)
            count = delivery.attempt_count
            elapsed = now - delivery.attempt_time
            can_attempt = not count or elapsed >= get_retry_delay(count - 1)
            if delivery.message and delivery.attempt is None and can_attempt:
                future = delivery.destination.send_in_background(delivery.message)
                delivery.attempt = delivery.message, future
                delivery.attempt_count = count + 1
                delivery.attempt_time = now


def _collect_result(delivery: _Delivery, now: int) -> None:
    if delivery.attempt is None:
        return
    message, future = delivery.attempt
    if not future.done() and now - delivery.attempt_time < SEND_TIMEOUT_SECONDS * SECOND:
        return
    delivery.attempt = None
    name = delivery.destination.name
    if reason := future.result() if future.done() else "the request timed out":
        log.warning("Could not send the storage alert to %s: %s", name, reason)
        return
    log.info("Sent the storage alert to %s", name)
    if delivery.message is message:
        delivery.message = None
