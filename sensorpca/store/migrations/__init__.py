"""Upgrades the checkpoint of an older format, one format at a time.

A migration sees plain data only: a struct is a dict by field name, and a tuple or set is a list. It
imports no stored class, so it keeps working however those change. A field that it omits gets its
default.
"""

from collections.abc import Callable

from sensorpca.store.migrations.format_2 import migrate_to_format_2
from sensorpca.store.migrations.format_3 import migrate_to_format_3
from sensorpca.store.migrations.format_4 import migrate_to_format_4
from sensorpca.store.migrations.plain_checkpoint import PlainCheckpoint

# By the format that each one produces.
MIGRATIONS: dict[int, Callable[[PlainCheckpoint], None]] = {
    2: migrate_to_format_2,
    3: migrate_to_format_3,
    4: migrate_to_format_4,
}


def migrate_checkpoint(checkpoint: PlainCheckpoint, stored_format: int) -> None:
    for target_format, migration in MIGRATIONS.items():
        if target_format > stored_format:
            migration(checkpoint)
