"""Decides which daemon owns an MQTT session when two connect with the same client id.

A broker assigns the session to the client that connected last, and the messages that it
acknowledges are lost to the other. A disconnected daemon reconnects immediately. So a daemon that
joins an existing session starts with a probation period, in which it does not acknowledge,
subscribe or publish. If it is evicted during that period, the session is in use and the daemon
exits. Otherwise the previous owner has stopped.

Unless the broker sends a reason code, an eviction is indistinguishable from a network failure. So
the exiting daemon queues a takeover notice in the session, and the owner reports a conflict on that
notice, not on a few disconnects.
"""

import hashlib
import json
import math
import select
import socket
import time
from contextlib import suppress

from sensorpca.mqtt.connection import TAKEN_OVER, Connection, generate_client_id
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.store.database import Database
from sensorpca.util.errors import UserError

_PROBATION_SECONDS = 1  # for the database file that last owned the session
_NEW_CLIENT_PROBATION_SECONDS = 10  # for a copy of that file, or another state
_CONFLICT_EVICTION_COUNT = 3
_CONFLICT_WINDOW_SECONDS = 20
_PROBE_TIMEOUT_SECONDS = 1
# Other programs send no takeover notice, and are detected by sustained evictions.
_SUSTAINED_EVICTION_COUNT = 10
_SUSTAINED_WINDOW_SECONDS = 60
TAKEOVER_SUFFIX = "/takeover"  # appended to the status topic
# An owner that was busy throughout the probation reconnects later and, unlike a daemon on
# probation, persists. So a new owner still exits if it is evicted this often in this period.
_NEW_OWNER_PERIOD_SECONDS = 600
_NEW_OWNER_EVICTION_COUNT = 10


class SessionInUseError(UserError):
    pass


class Session:
    def __init__(self, settings: MqttSettings, status_topic: str, database: Database) -> None:
        if not database.get("client_id"):
            database.put("client_id", generate_client_id())
        self.client_id: str = settings.client_id or database.get("client_id")
        self._database = database
        self._address = settings.parse_address()
        self._takeover_topic = status_topic + TAKEOVER_SUFFIX
        digest = hashlib.sha256(self.client_id.encode()).hexdigest()[:16]
        self._takeover_payload = json.dumps({"session": digest}).encode()
        self._owner_identity = [self.client_id, *database.get_file_identity()]
        self._is_new_client = database.get("session_holder") != self._owner_identity
        self._is_on_probation = False
        self._eviction_times: list[float] = []
        # The time of a disconnect that may have been an eviction.
        self._disconnect_time: float | None = None
        self._probe: socket.socket | None = None
        self._last_owned_time = self._acquisition_time = self._conflict_time = -math.inf

    @property
    def is_contested(self) -> bool:
        return time.monotonic() - self._conflict_time < _CONFLICT_WINDOW_SECONDS

    def handle_connect(self, connection: Connection) -> float:
        """Return the probation period in seconds, or 0 if none is needed."""
        disconnect_time, self._disconnect_time = self._disconnect_time, None
        if disconnect_time is not None and connection.session_present:
            if not self._probe_broker():
                self._eviction_times.clear()
            self._handle_eviction(disconnect_time, connection)
        is_ownership_stale = (
            time.monotonic() - self._last_owned_time > _NEW_CLIENT_PROBATION_SECONDS
        )
        self._is_on_probation = connection.session_present and is_ownership_stale
        if not self._is_on_probation:
            return 0
        return _NEW_CLIENT_PROBATION_SECONDS if self._is_new_client else _PROBATION_SECONDS

    def confirm_ownership(self) -> None:
        """Record this daemon as the owner. Call once the broker responds after the probation."""
        if self._is_new_client:
            self._database.put("session_holder", self._owner_identity)
            self._acquisition_time = time.monotonic() if self._is_on_probation else -math.inf
        if self._is_on_probation:
            self._eviction_times.clear()
        self._is_new_client = self._is_on_probation = False

    def handle_disconnect(self, connection: Connection) -> None:
        """Record a disconnect during the probation or after `confirm_ownership`."""
        now = time.monotonic()
        if not self._is_on_probation:
            self._last_owned_time = now
        if connection.disconnect_reason == TAKEN_OVER:
            self._handle_eviction(now, connection)
        elif connection.is_possible_takeover:
            self._disconnect_time = now

    def handle_takeover_notice(self, payload: bytes) -> None:
        if payload == self._takeover_payload:  # a wildcard also matches other sessions'
            self._conflict_time = time.monotonic()

    def handle_connect_failure(self) -> None:
        self._disconnect_time = None

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        self._probe = None

    def _probe_broker(self) -> bool:
        """Return whether the broker has stayed up since the last call, and open a new probe.

        A fast broker restart resembles an eviction, but closes every connection. The probe is a
        plain TCP connection, since an MQTT login could itself be assigned the session.
        """
        has_stayed_up = self._probe is not None and not select.select([self._probe], [], [], 0)[0]
        self.close()
        with suppress(OSError):
            address = self._address.host, self._address.port
            self._probe = socket.create_connection(address, _PROBE_TIMEOUT_SECONDS)
        return has_stayed_up

    def _handle_eviction(self, now: float, connection: Connection) -> None:
        """Record an eviction, and raise `SessionInUseError` if this daemon must exit."""
        self._eviction_times = [
            eviction_time
            for eviction_time in self._eviction_times
            if now - eviction_time < _SUSTAINED_WINDOW_SECONDS
        ]
        self._eviction_times.append(now)
        recent_count = sum(
            now - eviction_time < _CONFLICT_WINDOW_SECONDS for eviction_time in self._eviction_times
        )
        is_confirmed = connection.disconnect_reason == TAKEN_OVER
        is_new_owner = now - self._acquisition_time < _NEW_OWNER_PERIOD_SECONDS
        if is_new_owner and recent_count >= _NEW_OWNER_EVICTION_COUNT:
            self._database.put("session_holder", None)
            self._database.commit()
        elif not self._is_on_probation:
            if is_confirmed or len(self._eviction_times) >= _SUSTAINED_EVICTION_COUNT:
                self._conflict_time = now
            return
        elif not is_confirmed and recent_count < _CONFLICT_EVICTION_COUNT:
            return
        if not connection.disconnect_reason:
            connection.enqueue_in_session(self._takeover_topic, self._takeover_payload)
        connection.close()
        raise SessionInUseError(
            f"another client is using the session {self.client_id} on {connection.name}, so this"
            " daemon gives way. To take its place, stop it first. To run beside it, set another"
            " mqtt.client_id and mqtt.publish"
        )
