"""Reads recorded logs and yields their readings in time order."""

from sensorpca.formats.errors import NoTimeColumnError
from sensorpca.logs.log import Log
from sensorpca.logs.opening import open_log
from sensorpca.logs.plain_tables import read_plain_table

__all__ = ["Log", "NoTimeColumnError", "open_log", "read_plain_table"]
