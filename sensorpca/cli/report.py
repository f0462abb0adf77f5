"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sensorpca.cli import options, terminal


def report(
    folder: options.StoreDirectory,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE.html", help="The file to write.")],
    days: Annotated[float | None, Option(help="Only the last so many days.")] = None,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Where the period ends. Nothing later is shown.")
    ] = None,
) -> None:
    """Write the dashboard's pages as one HTML file that needs no network."""
    from sensorpca.util.threads import limit_blas_threads
    from sensorpca.views.report import write_report

    with limit_blas_threads(), terminal.redirect_messages(out):
        byte_count = write_report(folder, out, days, until)
        print(f"Wrote {out} ({byte_count / 1e6:.1f} MB)")
