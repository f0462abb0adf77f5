"""Enforces each area's `max_channels` on a log."""

from collections import Counter
from collections.abc import Collection, Mapping

from sensorpca.config.schema import Config
from sensorpca.util.errors import UserError


def check_channel_limits(
    config: Config, channels: Collection[str], subscribed_areas: Mapping[str, str]
) -> None:
    """Raises UserError if an area has more of `channels` than its `max_channels`.

    `subscribed_areas` has the area of each channel whose subscription names one.
    """
    areas = config.all_areas
    if len(channels) <= min(area.max_channels for area in areas.values()):
        return
    counts = Counter(
        config.routing.find_area(name, subscribed_areas.get(name)) for name in channels
    )
    for name, area in areas.items():
        if counts[name] > area.max_channels:
            key = f"areas.{name}.max_channels" if config.areas else "max_channels"
            raise UserError(
                f"the area {name!r} has at least {counts[name]:,} channels, but {key} is "
                f"{area.max_channels:,}; check layout.detector, select fewer with "
                f"detectors.include, or raise {key}"
            )
