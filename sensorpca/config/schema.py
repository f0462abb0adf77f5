"""The settings of every layer, composed. configs/example.yaml explains each key."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

import msgspec

from sensorpca.config.planned import PlannedSettings
from sensorpca.expectation.calendar import DEFAULT_WEEKEND, Calendar, CalendarSettings
from sensorpca.forecast.settings import ForecastSettings
from sensorpca.formats.layouts import Layout
from sensorpca.formats.messages.subscriptions import Routing, Subscription
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.notify.settings import NotifySettings
from sensorpca.pca.settings import ModelSettings
from sensorpca.store.records.retention import RetentionSettings
from sensorpca.stream.assembly.channel_index import MAX_CHANNELS
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.durations import HOUR, SECOND, Duration
from sensorpca.util.errors import UserError
from sensorpca.util.planned_work import WorkPlan

DEFAULT_HTTP_ADDRESS = "127.0.0.1:8490"


class AreaConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    interval: Duration | None = None
    period: Duration | None = None
    wait_for_late: Duration = Duration(90 * SECOND)
    silence_timeout: Duration | None = msgspec.field(default=None, name="patience")
    max_channels: Annotated[int, msgspec.Meta(ge=1)] = MAX_CHANNELS
    detectors: DetectorSettings = DetectorSettings()
    model: ModelSettings = ModelSettings()
    monitor: MonitorSettings = MonitorSettings()
    forecast: ForecastSettings = ForecastSettings()
    calendar: CalendarSettings = CalendarSettings()
    planned: tuple[PlannedSettings, ...] = ()

    def __post_init__(self) -> None:
        durations = {
            "interval": self.interval,
            "period": self.period,
            "patience": self.silence_timeout,
        }
        for key, duration in durations.items():
            if duration == 0:
                raise ValueError(f"{key} must be above zero")
        if self.interval and self.period and self.interval % self.period:
            raise ValueError(f"interval {self.interval} is no multiple of period {self.period}")

    @property
    def effective_silence_timeout(self) -> int:
        """`silence_timeout` or its default, in milliseconds."""
        return self.silence_timeout or max(HOUR, 2 * self.wait_for_late)

    def get_calendar(self, timezone: str) -> Calendar:
        return Calendar(timezone, self.calendar.weekend_days or DEFAULT_WEEKEND)

    def build_work_plan(self, timezone: str) -> WorkPlan:
        entries = []
        for entry in self.planned:
            try:
                entries.append(entry.to_planned_work(timezone))
            except ValueError as error:
                raise ValueError(f"planned, the entry for {entry.detectors!r}: {error}") from None
        return tuple(entries)


class Config(AreaConfig, frozen=True, forbid_unknown_fields=True, dict=True):
    timezone: str = "UTC"
    state: str = "./state"
    mqtt: MqttSettings = MqttSettings()
    http: str | int | bool = DEFAULT_HTTP_ADDRESS
    retention: RetentionSettings = RetentionSettings()
    notify: NotifySettings | None = None
    layout: Layout = Layout()
    areas: dict[str, AreaConfig] = {}
    running: tuple[str, ...] = ()  # the areas that this daemon runs; empty means all

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            ZoneInfo(self.timezone)
        except KeyError, ValueError, OSError:
            zones = {zone.lower(): zone for zone in available_timezones()}
            if self.timezone.lower() not in zones:
                raise ValueError(
                    f"timezone {self.timezone!r} is no name like Europe/Berlin"
                ) from None
            msgspec.structs.force_setattr(self, "timezone", zones[self.timezone.lower()])
        for area in (self, *self.areas.values()):
            area.build_work_plan(self.timezone)
        for name in self.areas:
            # The name is used as a topic level and in file names.
            if not re.fullmatch(r"\w[\w.-]{0,63}", name):
                raise ValueError(f"the area name {name!r} may only have letters, digits and _ . -")
        for subscription in self.mqtt.subscribe:
            if subscription.area and subscription.area not in (self.areas or ["default"]):
                raise ValueError(
                    f"mqtt.subscribe names the area {subscription.area!r}, not in areas"
                )
        self.parse_http_address()

    def parse_http_address(self) -> tuple[str, int] | None:
        """Return (host, port), or None if HTTP is disabled. Raises ValueError if malformed."""
        if self.http is False or self.http == "false":
            return None
        text = DEFAULT_HTTP_ADDRESS if self.http is True else str(self.http).removeprefix("http://")
        with suppress(ValueError):
            url = urlsplit(f"//:{text}" if text.isdigit() else f"//{text}")
            if url.port is not None:
                return url.hostname or "127.0.0.1", url.port
        raise ValueError(
            f"http is {self.http!r}: give host:port, such as {DEFAULT_HTTP_ADDRESS}, or false"
        )

    @property
    def state_directory(self) -> Path:
        return Path(self.state).expanduser()

    @property
    def capture_subscriptions(self) -> tuple[Subscription, ...]:
        """The subscriptions for parsing a broker capture. Empty (all topics) unless configured."""
        return () if self.mqtt.subscribe == MqttSettings().subscribe else self.mqtt.subscribe

    @property
    def max_period(self) -> int | None:
        """The largest configured `period` of any area, in milliseconds."""
        return max((area.period or 0 for area in self.all_areas.values()), default=0) or None

    @property
    def status_topic(self) -> str:
        """Includes the `running` areas, so that daemons with one prefix have distinct topics."""
        return "/".join(filter(None, [self.mqtt.publish, "_".join(self.running), "status"]))

    @property
    def all_areas(self) -> dict[str, AreaConfig]:
        shared = {key: getattr(self, key) for key in AreaConfig.__struct_fields__}
        areas = self.areas or {"default": AreaConfig(**shared)}
        return {name: area for name, area in areas.items() if name in (self.running or areas)}

    def select_areas(self, names: list[str]) -> Config:
        """Return the config of a daemon that runs the areas `names`, while others run the rest."""
        if unknown := [name for name in names if name not in self.areas]:
            raise UserError(f"--area {unknown[0]}: the areas are {', '.join(self.areas) or 'none'}")
        suffix = "_".join(sorted(set(names)))
        mqtt = self.mqtt
        return msgspec.structs.replace(
            self,
            running=tuple(sorted(set(names))),
            state=str(Path(self.state) / suffix),
            mqtt=msgspec.structs.replace(
                mqtt,
                client_id=mqtt.client_id and f"{mqtt.client_id}-{suffix}",
                subscribe=tuple(
                    subscription
                    for subscription in mqtt.subscribe
                    if subscription.area in (None, *names)
                ),
            ),
        )

    @cached_property
    def routing(self) -> Routing:
        areas = {name: area.detectors for name, area in self.areas.items()}
        return Routing(self.timezone, self.mqtt.subscribe, self.detectors, areas, self.running)
