"""Options and arguments shared by several commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from sensorpca.config.schema import Config

ConfigFile = Annotated[Path | None, Option("--config", "-c", metavar="FILE", help="A YAML config.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY.PATH=VALUE", help="Set a config key. May be repeated."),
]
Format = Annotated[
    str | None, Option("--format", metavar="NAME", help="A city's layout, such as muenster.")
]
Logs = Annotated[list[str], Argument(metavar="LOG...", help="Files, folders or globs.")]
StoreDirectory = Annotated[
    Path, Argument(metavar="DIR", help="A daemon's state or a replay's output.")
]
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The folder for the results.")]
Filled = Annotated[
    bool, Option("--filled", help="Also write all channels, with estimates in the gaps.")
]
Speed = Annotated[float, Option(min=0, help="Times faster than real time; 0 sends all at once.")]
Topic = Annotated[
    str | None, Option(help="Where to publish; by default under the first subscription.")
]


def prepare_command(
    config_path: Path | None, overrides: list[str] | None, layout: str | None = None
) -> Config:
    """Configure logging, thread pools and the allocator, and load the config."""
    from sensorpca.cli.terminal import configure_logging
    from sensorpca.config.loading import load_config
    from sensorpca.util.arrays import raise_mmap_threshold
    from sensorpca.util.threads import limit_blas_threads_permanently

    configure_logging()
    limit_blas_threads_permanently()
    raise_mmap_threshold()
    return load_config(config_path, overrides or (), layout)
