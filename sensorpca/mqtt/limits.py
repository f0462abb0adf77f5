"""A broker's limits and optional features."""

from typing import Any, Self

import msgspec

from sensorpca.stream.readings import Message

MAX_PACKET_BYTES = 268_435_455  # the protocol limit
SAFE_PACKET_BYTES = 256  # a packet of up to this size is never rejected for its size
MAX_IN_FLIGHT = 20  # unacknowledged messages that brokers accept by default
SESSION_EXPIRY_SECONDS = 30 * 86_400

_HEADER_BYTES = 10  # type, length, topic length, packet id and empty properties


class BrokerLimits(msgspec.Struct, kw_only=True):
    max_packet_bytes: int = MAX_PACKET_BYTES
    max_in_flight: int = MAX_IN_FLIGHT
    max_qos: int = 1
    supports_retain: bool = True
    supports_will: bool = True
    supports_wildcards: bool = True
    session_expiry_seconds: int = SESSION_EXPIRY_SECONDS

    @classmethod
    def from_connack(cls, properties: Any, supports_will: bool) -> Self:
        """Read the properties of an MQTT 5 CONNACK. An absent property means no restriction."""
        return cls(
            max_packet_bytes=min(
                getattr(properties, "MaximumPacketSize", MAX_PACKET_BYTES), MAX_PACKET_BYTES
            ),
            max_in_flight=min(getattr(properties, "ReceiveMaximum", MAX_IN_FLIGHT), MAX_IN_FLIGHT),
            max_qos=min(getattr(properties, "MaximumQoS", 1), 1),
            supports_retain=bool(getattr(properties, "RetainAvailable", True)),
            supports_will=supports_will,
            supports_wildcards=bool(getattr(properties, "WildcardSubscriptionAvailable", True)),
            session_expiry_seconds=getattr(
                properties, "SessionExpiryInterval", SESSION_EXPIRY_SECONDS
            ),
        )

    def list_limitations(self) -> list[str]:
        """Describe each missing feature that the daemon needs, as text to follow a broker name."""
        limitations = {
            "grants only QoS 0, so messages can be lost whenever the connection is": (
                self.max_qos == 0
            ),
            "retains nothing, so a new subscriber gets no basis or status until the next": (
                not self.supports_retain
            ),
            "takes no last will, so the status stays online if the daemon dies": (
                not self.supports_will
            ),
            f"keeps the session for only {self.session_expiry_seconds} s, so a longer stop"
            " loses messages": self.session_expiry_seconds < 86_400,
        }
        return [text for text, applies in limitations.items() if applies]


def estimate_packet_size(message: Message) -> int:
    """Return an upper bound on the size of the PUBLISH packet, in bytes."""
    topic, payload, _ = message
    return _HEADER_BYTES + len(topic.encode()) + len(payload)
