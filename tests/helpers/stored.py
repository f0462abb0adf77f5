"""The inputs of the stores in store/formats/, and a description of the stored types."""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import inspect
from support import run_cli

from sensorpca.daemon.notifier import NotifierState
from sensorpca.daemon.pipeline import DaemonState
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.faults.scores import CAUSE_COUNT
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.stream.results import Forecast, Results
from sensorpca.util.timestamps import is_timestamp

OWNERS = ("run", "replay", "fit")
MODEL = {"warm_up": "1d", "components": 0.995}
SETTINGS = {"interval": "1h", "state": "state", "http": False, "model": MODEL}
SETTINGS |= {"timezone": "Europe/Prague", "detectors": {"exclude": "^X", "group": "^(.)"}}
STORED_TYPES = {
    "results": Results,
    "bases": Basis,
    "events": Event,
    "daily": Daily,
    "forecasts": Forecast,
    "state": DaemonState,
    "notifier": NotifierState,
}
STORED_MESSAGE_COUNT = 260  # sent before the store was recorded
NEXT_INTERVAL_COUNT = 3  # processed after that


def build_messages():
    """Hourly counts in which C1 breaks 12 hours before the store is recorded."""
    rows = [
        (hour, 10 + 3 * min(hour % 24, 24 - hour % 24))
        for hour in range(STORED_MESSAGE_COUNT + NEXT_INTERVAL_COUNT)
    ]
    return [
        {
            "time": 1_704_672_000 + 3600 * hour,
            "values": {
                "A1.count": level + hour % 3,
                "A2.count": 2 * level + hour % 5,
                "B1.count": level + 3 * (hour % 24 > 12) + hour % 2,
                "C1.count": -1 if hour > STORED_MESSAGE_COUNT - 12 else 3 * level + hour % 4,
                "X1.count": 1,
            },
        }
        for hour, level in rows
    ]


def export_everything(store, out):
    """The status and all exported files of a store."""
    status = json.loads(run_cli("status", store, "--json").stdout)
    options = ["--filled", "--journal"] if _read_owner(store) == "run" else []
    run_cli("export", store, "--out", out, *options)
    files = {path.name: path.read_text() for path in out.iterdir() if not path.name.startswith(".")}
    return {"readings": status["readings"], "areas": status["areas"], "files": files}


def _read_owner(store):
    with closing(sqlite3.connect(store / FILE_NAME)) as connection:
        query = "SELECT json FROM meta WHERE key = 'owner'"
        return json.loads(connection.execute(query).fetchone()[0])


def describe_stored_shape():
    """The tables, and a line for each stored field by its path. Names of classes play no part."""
    with (
        tempfile.TemporaryDirectory() as directory,
        open_for_writing(Path(directory) / FILE_NAME, "run") as database,
    ):
        tables = database.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
    lines, paths_by_class = sorted(" ".join(sql.split()) for (sql,) in tables), {}
    for root, kind in STORED_TYPES.items():
        _describe_type(inspect.type_info(kind), root, paths_by_class, lines)
    return "\n".join(lines) + "\n"


def _describe_type(kind, path, paths_by_class, lines):
    """Give a type's name, and add the lines of any struct that is met for the first time."""
    match kind:
        case inspect.Metadata(type=inner):
            return _describe_type(inner, path, paths_by_class, lines) + " timestamp" * is_timestamp(
                kind
            )
        case inspect.StructType(cls=cls) if cls in paths_by_class:
            return f"as {paths_by_class[cls]}"
        case inspect.StructType(cls=cls):
            paths_by_class[cls] = path
            for field in sorted(kind.fields, key=lambda field: field.name):
                name = _describe_type(field.type, f"{path}.{field.name}", paths_by_class, lines)
                if rows := getattr(field.default_factory, "shape", None):
                    # Such rows are stored with their names, so a new cause changes no format.
                    is_by_cause = rows == (CAUSE_COUNT,) and "cause_names" in cls.__struct_fields__
                    name += f" {'(causes,)' if is_by_cause else rows} for each channel"
                if cls.__struct_config__.omit_defaults and field.default is not msgspec.NODEFAULT:
                    name += f", left out if {field.default!r}"
                lines.append(f"{path}.{field.name}: {name}")
            return f"struct {kind.tag!r}" if kind.tag else "struct"
        case inspect.LiteralType(values=values):
            return " | ".join(sorted(map(repr, values)))
        case inspect.UnionType(types=types):
            return " | ".join(
                sorted(_describe_type(each, path, paths_by_class, lines) for each in types)
            )
        case inspect.CustomType(cls=cls):
            return "array" if "ndarray" in repr(cls) else "int"
    parts = [
        getattr(kind, key) for key in ("key_type", "value_type", "item_type") if hasattr(kind, key)
    ]
    names = [
        _describe_type(each, f"{path}[]", paths_by_class, lines)
        for each in getattr(kind, "item_types", parts)
    ]
    return type(kind).__name__.removesuffix("Type").lower() + (
        f"[{', '.join(names)}]" * bool(names)
    )
