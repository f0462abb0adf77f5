import os
import tomllib

from support import ROOT, run_cli


def test_version_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run_cli("--version").stdout == f"sensorpca {project['version']}\n"


def test_characters_outside_the_stdout_encoding_are_escaped(tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text("time,Žižkov,Dvořák\n2027-01-14 00:00,1,2\n2027-01-14 01:00,3,5\n", "utf-8")
    result = run_cli(
        "inspect", log_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252"
    )
    assert "Dvo\\u0159ák, Žižkov" in result.stdout
