"""The output types. A file may only be replaced by one of the same type."""

from pathlib import Path

from sensorpca.store.database import open_for_reading
from sensorpca.store.files.manifest import OutputCode, OutputType
from sensorpca.util.errors import UserError

CONFIG_HEADING = "# Written by `sensorpca inspect`. configs/example.yaml lists the other keys.\n"
REPAIR_COLUMNS = (
    *("detector", "name", "group", "state", "since", "availability", "usable", "incidents"),
    *("vehicles_affected", "area", "cause", "level", "this_week", "acknowledged", "incident"),
)
_REPORT_HEAD_BYTES = 4096


def _is_batch_store(path: Path) -> bool:
    try:
        with open_for_reading(path) as database:
            return database.get("owner") in ("replay", "fit")
    except UserError:
        return False


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_REPORT_HEAD_BYTES)
    return b"\n<title>sensorpca</title>\n" in head and b"Content-Security-Policy" in head


RESULT = OutputType(OutputCode.RESULT, "a result")
JOURNAL = OutputType(OutputCode.JOURNAL, "a journal")
LISTING = OutputType(OutputCode.LISTING, "a listing")
RESTORED = OutputType(OutputCode.RESTORED, "a table of restored channels")
SIMULATION = OutputType(OutputCode.SIMULATION, "a simulated log")
TRUTH = OutputType(OutputCode.TRUTH, "a simulation's truth")
REGISTER = OutputType(OutputCode.REGISTER, "a simulated city's register")
CONFIG = OutputType(OutputCode.CONFIG, "a config")
# These two are identified by content. `ack` modifies a store, which would invalidate a checksum.
STORE = OutputType(None, "a replay's or a fit's store", _is_batch_store)
REPORT = OutputType(None, "a report", _is_report)
# Never replaced: it may have become a daemon's state.
BACKUP = OutputType(None, "a backup", lambda _: False)
