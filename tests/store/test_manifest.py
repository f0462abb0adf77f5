"""Manifests identify an output's type by a stable code, independent of its description."""

import hashlib
import json

import pytest

from sensorpca.store.files import output_types
from sensorpca.store.files.atomic_write import write_atomically
from sensorpca.store.files.manifest import OutputCode, OutputType
from sensorpca.util.errors import UserError

# The codes that version 0.2.0 wrote, which users' manifests contain.
RELEASED_TYPES = {
    "a result": output_types.RESULT,
    "a journal": output_types.JOURNAL,
    "a listing": output_types.LISTING,
    "a table of restored channels": output_types.RESTORED,
    "a simulated log": output_types.SIMULATION,
    "a simulation's truth": output_types.TRUTH,
    "a simulated city's register": output_types.REGISTER,
    "a config": output_types.CONFIG,
}


def write_released_output(directory, code):
    """Write an output and its manifest in the format of version 0.2.0."""
    path = directory / "a.csv"
    path.write_bytes(b"old\n")
    manifest = {"kind": code, "sha256": [hashlib.sha256(b"old\n").hexdigest()]}
    (directory / ".a.csv.sensorpca").write_text(json.dumps(manifest) + "\n")
    return path


def replace_output(path, output_type):
    with write_atomically({path: output_type}) as outputs, outputs.open_file(path) as file:
        file.write(b"new\n")


@pytest.mark.parametrize("code", RELEASED_TYPES)
def test_released_manifest_is_accepted_after_the_description_changes(tmp_path, code):
    path = write_released_output(tmp_path, code)
    replace_output(path, RELEASED_TYPES[code]._replace(description="another wording"))
    assert path.read_bytes() == b"new\n"
    assert json.loads((tmp_path / ".a.csv.sensorpca").read_text())["kind"] == code


@pytest.mark.parametrize("code", ["a journal", "code_of_a_newer_version"])
def test_manifest_with_another_code_is_rejected_despite_a_matching_description(tmp_path, code):
    path = write_released_output(tmp_path, code)
    with pytest.raises(UserError, match=f"it is not {code} that sensorpca wrote"):
        replace_output(path, OutputType(OutputCode.RESULT, description=code))
    assert path.read_bytes() == b"old\n"
