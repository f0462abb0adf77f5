"""Checks the commands, configs, Python examples and links in README.md and docs/."""

import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import plotly.graph_objects
import pytest
import typer
from support import run_cli

from sensorpca.cli import app
from sensorpca.config.loading import load_config

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND_PATTERN = re.compile(r"^(?: {4})?sensorpca ([a-z].*)$", re.MULTILINE)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def extract_commands(page):
    indented = re.findall(r"^ {4}\S.*$", PAGES[page].read_text(), re.MULTILINE)
    lines = COMMAND_PATTERN.findall("\n".join([*extract_code_blocks(page, "sh"), *indented]))
    return [shlex.split(line, comments=True) for line in lines]


def needs_service(command):
    """Return whether `command` needs a broker, a mail server, a cluster or a running daemon.

    Such commands are only parsed here. Other tests execute them.
    """
    is_publishing = command[0] == "simulate" and "--out" not in command
    is_service_command = command[0] in ("run", "notify", "ack", "backup", "rejected")
    return is_publishing or is_service_command or "--scheduler" in command


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """Return a directory with the input files that the examples assume to exist."""
    directory = tmp_path_factory.mktemp("examples")
    run_cli(
        "simulate",
        "--detectors=12",
        "--set=interval=15m",
        "--out=log.csv",
        "--register=detectors.csv",
        cwd=directory,
    )
    run_cli("replay", "log.csv", "--out", "out", cwd=directory)
    shutil.copytree(directory / "out", directory / "state")
    shutil.copy(directory / "log.csv", directory / "counts.csv")
    return directory


@pytest.fixture
def working_directory(example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))


@pytest.mark.parametrize("page", [*filter(extract_commands, PAGES)])
def test_documented_commands_succeed(page, working_directory, request):
    if page == "README.md":
        Path("muenster").mkdir()
        for day_path in (request.getfixturevalue("shared_data") / "muenster").glob("2015_01_[01]*"):
            shutil.copy(day_path, "muenster")
    if page == "going-live.md":
        Path("city.yaml").write_text(extract_code_blocks(page, "yaml")[0])
    for command in extract_commands(page):
        if needs_service(command):
            parser = typer.main.get_command(app).commands[command[0]]
            assert parser.make_context(command[0], command[1:]).params
            continue
        if command[0] == "simulate":  # it does not overwrite an existing file
            Path(command[command.index("--out") + 1]).unlink(missing_ok=True)
        stdout = run_cli(*command).stdout
        output_paths = [name for key, name in pairwise(command) if key in ("--out", "-o")]
        assert all(Path(name).exists() for name in output_paths) and (stdout or output_paths)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page, "yaml")])
def test_documented_configs_load(page, working_directory):
    Path("zaehlstellen.csv").write_text("Zaehlstelle,Strasse,Breite,Laenge\nA,Ring,51.96,7.63\n")
    for text in extract_code_blocks(page, "yaml"):
        Path("config.yaml").write_text(text)
        assert load_config(Path("config.yaml"), []) != load_config(None, [])


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page, "python")])
def test_documented_python_examples_run(page, working_directory, monkeypatch):
    monkeypatch.setattr(plotly.graph_objects.Figure, "show", plotly.graph_objects.Figure.to_json)
    namespace = {}
    for code in extract_code_blocks(page, "python"):
        exec(code, namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_and_anchors_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs
