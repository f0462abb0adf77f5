"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

import gc
import io
import sys
from typing import Annotated

import typer

from sensorpca.cli import analysis, inspect, live, recorded, repairs, report
from sensorpca.util.errors import UserError

app = typer.Typer(
    help="Reduce a city's traffic detectors to a few virtual ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    live.demo,
    live.run,
    inspect.inspect,
    recorded.replay,
    analysis.fit,
    analysis.regress,
    analysis.select,
    analysis.similar,
    analysis.restore,
    recorded.simulate,
    recorded.publish,
    live.status,
    repairs.detectors,
    live.ack,
    live.notify,
    live.rejected,
    live.export,
    report.report,
    live.backup,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sensorpca {version('sensorpca')}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, escape characters that the encoding lacks, so that names stay distinct.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(20_000)  # imports allocate many objects and little garbage
    try:
        app(prog_name="sensorpca")
    except UserError as error:
        _fail_with_message(str(error))
    except OSError as error:
        _fail_with_message(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    finally:
        gc.freeze()  # skips the collection at exit, which takes longer than many commands


def _fail_with_message(message: str) -> None:
    print(f"sensorpca: {message}", file=sys.stderr)
    sys.exit(2)
