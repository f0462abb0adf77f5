"""The report: every page of a store in one self-contained HTML file."""

import base64
import gzip
import hashlib
import io
from pathlib import Path

import msgspec

from sensorpca.store.database import find_store_path, open_for_reading
from sensorpca.store.files.atomic_write import write_atomically
from sensorpca.store.files.output_types import REPORT
from sensorpca.util.errors import UserError
from sensorpca.views.data.area import StoreSnapshot
from sensorpca.views.pages import (
    CONTENT_SECURITY_POLICY,
    SCRIPT_NAMES,
    AreaPages,
    read_asset,
    templates,
)
from sensorpca.views.plots.charts import MAX_POINTS

_TOTAL_CHANNEL_POINTS = 300_000  # divided between the channels, so that the file fits in an email
_MIN_CHANNEL_POINTS = 100


def write_report(
    directory: Path, output_path: Path, days: float | None = None, until: str | None = None
) -> int:
    """Write the report of the store in `directory`, and return its size in bytes."""
    database_path = find_store_path(directory)
    if output_path.exists() and output_path.samefile(database_path):
        raise UserError(f"{output_path} is the store itself: choose another file for the report")
    with write_atomically({output_path: REPORT}, [database_path]) as outputs:
        html = _render_report(directory, days, until)
        with outputs.open_file(output_path) as file:
            file.write(html)
    return len(html)


def _render_report(directory: Path, days: float | None, until: str | None) -> bytes:
    compressed = io.BytesIO()
    with (
        open_for_reading(directory) as database,
        gzip.open(compressed, "wb", compresslevel=5) as archive,
    ):
        store = StoreSnapshot(database)
        channel_count = sum(summary["channels"] for summary in store.area_summaries.values())
        points_per_channel = _TOTAL_CHANNEL_POINTS // max(channel_count, 1)
        max_points = min(max(points_per_channel, _MIN_CHANNEL_POINTS), MAX_POINTS)
        for area_name in store.area_summaries:
            pages = AreaPages(store, area_name, days, until, max_channel_points=max_points)
            for view in pages.available_views:
                for item in ("", *pages.list_items(view)):
                    # One line per page, so that the browser parses only the page that it displays.
                    page = msgspec.json.encode(pages.render_page(view, item))
                    archive.write(b"%s %s\n" % (pages.build_url(view, item).encode(), page))
    scripts = [read_asset(name) for name in SCRIPT_NAMES]
    digests = (hashlib.sha256(script.encode()).digest() for script in scripts)
    script_sources = " ".join(f"'sha256-{_encode_base64(digest)}'" for digest in digests)
    report = {
        "policy": f"{CONTENT_SECURITY_POLICY}; script-src {script_sources}",
        "pages": _encode_base64(compressed.getvalue()),
        "scripts": scripts,
    }
    html = templates.get_template("shell.html").render(css=read_asset("page.css"), report=report)
    return html.encode()


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
