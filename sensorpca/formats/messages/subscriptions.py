"""Topic patterns, decoding of MQTT messages, and routing of channels to areas."""

import re
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from sensorpca.formats.mappings import PayloadMapping
from sensorpca.formats.messages.dst_fold import DstFoldResolver
from sensorpca.formats.messages.payloads import DecodeFailure, PayloadDecoder
from sensorpca.stream.readings import DEFAULT_CONVENTION, Convention, DetectorSettings, Reading
from sensorpca.util.channels import is_valid_name

MAX_TOPIC_LENGTH = 1024

# `{detector=13}` matches only that detector, for brokers that do not allow wildcards.
_PLACEHOLDER = re.compile(r"\{(detector|measure)(?:=([^{}/+#]+))?\}")
_SHARE_PREFIX = re.compile(r"^\$share/[^/]+/")


class Subscription(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An entry of `mqtt.subscribe`: a topic pattern, with its area and payload mapping.

    >>> Subscription("v1.1/Datastreams({detector})/Observations").topic_filter
    'v1.1/+/Observations'
    """

    topic: str
    area: str | None = None
    payload: PayloadMapping | None = None

    def __post_init__(self) -> None:
        *leading_levels, _ = levels = self.topic.split("/")
        has_partial_wildcard = any(len(level) > 1 and {"+", "#"} & set(level) for level in levels)
        if not is_valid_name(self.topic) or has_partial_wildcard or "#" in leading_levels:
            raise ValueError(f"{self.topic!r} is not a topic filter such as traffic/#")
        if {"{", "}"} & set(_PLACEHOLDER.sub("", self.topic)):
            raise ValueError(f"{self.topic!r} may only have {{detector}} and {{measure}} in braces")
        if "}{" in self.topic:
            raise ValueError(f"{self.topic!r} needs some text between two names in braces")
        mapping = self.payload or PayloadMapping()
        for role in self.placeholder_names:
            if getattr(mapping, role):
                raise ValueError(f"both the topic and payload.{role} name the {role}; keep one")
        lacks_measure = "measure" not in self.placeholder_names and not mapping.measure
        if mapping.value and lacks_measure and len(mapping.measures) > 1:
            raise ValueError("payload.value needs {measure} in the topic, or payload.measure")

    @property
    def topic_filter(self) -> str:
        """The MQTT topic filter, with placeholders replaced by wildcards or fixed values."""
        substituted = _PLACEHOLDER.sub(lambda placeholder: placeholder[2] or "+", self.topic)
        return "/".join("+" if "+" in level else level for level in substituted.split("/"))

    @property
    def placeholder_names(self) -> list[str]:
        """The name of each placeholder in `topic`: "detector" or "measure"."""
        return [placeholder[1] for placeholder in _PLACEHOLDER.finditer(self.topic)]


class Routing(msgspec.Struct, frozen=True):
    """The settings that decode messages and assign each channel to an area.

    The checkpoint stores only this part of the config, and each area's own settings.
    """

    timezone: str = "UTC"
    subscribe: tuple[Subscription, ...] = ()
    detectors: DetectorSettings = DetectorSettings()  # applies to all areas
    areas: dict[str, DetectorSettings] = {}  # empty if there is only the area `default`
    active_areas: tuple[str, ...] = ()  # the areas that this daemon runs; empty means all

    @property
    def is_unfiltered(self) -> bool:
        """Whether every channel goes to the area `default`."""
        return not (self.areas or self.detectors.include or self.detectors.exclude)

    def find_area(self, channel: str, subscription_area: str | None = None) -> str | None:
        """Return the first area that selects `channel`, or None if that area is not active.

        `subscription_area`, if given, is the only candidate.
        """
        if not self.detectors.is_channel_selected(channel):
            return None
        if not self.areas:
            return "default"
        candidates = [subscription_area] if subscription_area else self.areas
        area = next(
            (name for name in candidates if self.areas[name].is_channel_selected(channel)), None
        )
        return area if area in (self.active_areas or self.areas) else None


def _compile_topic_pattern(pattern: str) -> re.Pattern[str]:
    def translate_token(token: re.Match[str]) -> str:
        if token[1]:
            return f"({re.escape(token[2])})" if token[2] else "([^/]+)"
        return {"+": "[^/]*", "/#": "(?:/.*)?", "#": ".*"}.get(token[0], re.escape(token[0]))

    pattern = _SHARE_PREFIX.sub("", pattern)
    guard = r"(?!\$)" if pattern[:1] in "+#{" else ""  # a wildcard never matches $SYS
    return re.compile(
        guard + re.sub(f"{_PLACEHOLDER.pattern}|/#|.", translate_token, pattern), re.DOTALL
    )


class _Route(msgspec.Struct, frozen=True):
    decoder: PayloadDecoder
    area: str | None
    detector: str | None
    measure: str | None
    allows_arrival_time: bool
    convention: Convention
    fold_resolver: DstFoldResolver


class MessageDecoder:
    """Decodes each message with the first subscription that matches its topic.

    >>> decoder = MessageDecoder([Subscription("road/{detector}/{measure}", "north")], "UTC")
    >>> decoder.decode_message("road/D1/count", b"12", 60_000)[:3]
    ([(60000, 'D1.count', 12.0)], [], 'north')
    """

    def __init__(
        self,
        subscriptions: Sequence[Subscription],
        timezone: str,
        fold_resolvers: dict[str, DstFoldResolver] | None = None,
    ) -> None:
        """`fold_resolvers`, keyed by topic pattern, is the only state. It is updated in place."""
        self._subscriptions = [
            (
                subscription,
                _compile_topic_pattern(subscription.topic),
                PayloadDecoder(timezone, subscription.payload),
            )
            for subscription in subscriptions
        ]
        self._fold_resolvers = {} if fold_resolvers is None else fold_resolvers
        self._find_route_cached = lru_cache(maxsize=1 << 16)(self._find_route)

    def decode_message(
        self, topic: str, payload: bytes, arrival_time: int | None
    ) -> tuple[list[Reading], list[DecodeFailure], str | None, Convention]:
        """Return (readings, failures, area, convention). Never raises."""
        if len(topic) > MAX_TOPIC_LENGTH:
            return (
                [],
                [DecodeFailure(f"the topic is over {MAX_TOPIC_LENGTH} characters")],
                None,
                DEFAULT_CONVENTION,
            )
        route = self._find_route_cached(topic)
        if route is None:
            return [], [], None, DEFAULT_CONVENTION
        readings, failures = route.decoder.decode_payload(
            payload,
            arrival_time if route.allows_arrival_time else None,
            route.detector,
            route.measure,
        )
        if readings and arrival_time is not None:
            if route.decoder.time_parser.fold_offsets:
                readings = route.fold_resolver.resolve_readings(readings, arrival_time)
            elif readings[-1][0] != route.fold_resolver.last_time:
                route.fold_resolver.record_time(readings[-1][0], arrival_time)
        return readings, failures, route.area, route.convention

    def check_topic(self, topic: str) -> list[DecodeFailure]:
        """Return a failure if `topic` matches no subscription."""
        if self._find_route_cached(topic):
            return []
        reason = "the topic matches no entry of mqtt.subscribe"
        if any("." in subscription.topic for subscription, _, _ in self._subscriptions):
            reason += "; RabbitMQ delivers each dot in a topic as a slash"
        return [DecodeFailure(reason)]

    def _find_route(self, topic: str) -> _Route | None:
        for subscription, pattern, decoder in self._subscriptions:
            if match := pattern.fullmatch(topic):
                captures = list(zip(subscription.placeholder_names, match.groups(), strict=True))
                detector, measure = (
                    "_".join(text for name, text in captures if name == role) or None
                    for role in ("detector", "measure")
                )
                # On a plain filter, a message with no time probably belongs to another application.
                allows_arrival_time = bool(captures) or subscription.payload is not None
                mapping = subscription.payload or PayloadMapping()
                convention = Convention.from_settings(mapping.stamp, mapping.cumulative)
                fold_resolver = self._fold_resolvers.setdefault(
                    subscription.topic, DstFoldResolver()
                )
                return _Route(
                    decoder,
                    subscription.area,
                    detector,
                    measure,
                    allows_arrival_time,
                    convention,
                    fold_resolver,
                )
        return None
