"""Each area's register, stored so that readers of the store need no config."""

import re

import msgspec

from sensorpca.store.database import Database
from sensorpca.util.register import Register


def save_register(database: Database, area: str, register: Register) -> None:
    database.put(f"register of {area}", msgspec.to_builtins(register))


def load_register(database: Database, area: str) -> Register:
    # Formats 1 and 2 stored only the group pattern.
    legacy_register = {"pattern": database.get("groups", {}).get(area)}
    return msgspec.convert(database.get(f"register of {area}", legacy_register), Register)


def save_detector_filters(
    database: Database, area: str, filters: list[tuple[str | None, str | None]]
) -> None:
    """`filters` are pairs of the patterns `include` and `exclude`."""
    database.put(f"detector filters of {area}", filters)


def is_excluded(database: Database, area: str, detector: str) -> bool:
    """Whether the config that last wrote the store leaves `detector` out of `area`."""
    filters = database.get(f"detector filters of {area}", [])
    return any(
        (exclude and re.search(exclude, detector)) or not re.search(include or "", detector)
        for include, exclude in filters
    )
