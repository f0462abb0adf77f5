import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import sensorpca
from sensorpca.util.source import PACKAGES

SOURCE = Path(sensorpca.__file__).parent

SINGLE_KERNEL_SCRIPT = """
import numpy as np
from sensorpca.monitor.faults.fault_cusum import _find_columns_above
assert _find_columns_above(np.eye(2, 3), 0.5).tolist() == [True, True, False]
print("loaded" if _find_columns_above.stats.cache_hits else "compiled")
"""

PRECOMPILE_COVERAGE_SCRIPT = """
import numpy as np
from numba.core.registry import CPUDispatcher
import gc
from support import generate_low_rank
from sensorpca.config.loading import load_config
from sensorpca.pca.block import Block
from sensorpca.config.wiring import create_reducer
from sensorpca.store.codec import decode, encode
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.precompile import precompile_stream

def count_signatures():
    # Keyed by kernel, because a collection changes the order of gc.get_objects().
    return {item: len(item.signatures) for item in gc.get_objects() if type(item) is CPUDispatcher}

precompile_stream()
before = count_signatures()
rows = np.abs(100 + 20 * generate_low_rank(900, 12))
rows[np.random.default_rng(0).random(rows.shape) < 0.1] = np.nan
rows[400:, 0] = 0
rows[500:, 1] = 7
rows[600:610] = np.nan
rows[700, 2] = 65535
names = tuple(f"d{index}.count" for index in range(12))
times = np.r_[0:800, 900:1000] * 1_800_000
for settings in [], ["model.transform=sqrt", "model.min_coverage=0"]:
    reducer = create_reducer(load_config(None, settings), 1_800_000, "Europe/Prague", True)
    list(reducer.process_block(Block(times[:300], names[2:], rows[:300, 2:])))
    reducer = decode(encode(reducer), Reducer)
    list(reducer.process_block(Block(times[300:], names, np.asfortranarray(rows[300:]))))
print(count_signatures() == before and sum(before.values()) > 0)
"""


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1] / "helpers",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def copy_source(directory):
    ignore_compiled = shutil.ignore_patterns("__pycache__", "machine_code")
    return shutil.copytree(SOURCE, directory / "sensorpca", ignore=ignore_compiled)


def create_isolated_environment(directory):
    """Copy the package to `directory`. Returns environment variables for it and an empty cache."""
    copy_source(directory)
    return {"PYTHONPATH": str(directory), "NUMBA_CACHE_DIR": str(directory / "cache")}


def test_truncated_cache_files_are_recompiled_and_cached_again(tmp_path):
    environment = create_isolated_environment(tmp_path)
    assert run_python(SINGLE_KERNEL_SCRIPT, **environment) == "compiled"
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(b"")
    assert [run_python(SINGLE_KERNEL_SCRIPT, **environment) for _ in range(2)] == [
        "compiled",
        "loaded",
    ]


def test_compilation_succeeds_on_a_full_disk(tmp_path):
    forbid_writes = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert (
        run_python(forbid_writes + SINGLE_KERNEL_SCRIPT, **create_isolated_environment(tmp_path))
        == "compiled"
    )


def test_prebuilt_code_is_loaded_unless_it_is_truncated(tmp_path):
    run_python(SINGLE_KERNEL_SCRIPT, **create_isolated_environment(tmp_path / "builder"))
    environment = create_isolated_environment(tmp_path / "user")
    (prebuilt_directory := tmp_path / "user" / "sensorpca" / "machine_code").mkdir()
    for file in (tmp_path / "builder").rglob("*.nb?"):
        shutil.copy(file, prebuilt_directory)
    assert run_python(SINGLE_KERNEL_SCRIPT, **environment) == "loaded"
    for file in prebuilt_directory.iterdir():
        file.write_bytes(b"")
    assert [run_python(SINGLE_KERNEL_SCRIPT, **environment) for _ in range(2)] == [
        "compiled",
        "loaded",
    ]


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
@pytest.mark.parametrize("is_prebuilt", [False, True])
def test_a_corrupt_cache_file_is_recompiled_once(tmp_path, pattern, is_prebuilt):
    environment = create_isolated_environment(tmp_path)
    directory = tmp_path / "cache"
    run_python(SINGLE_KERNEL_SCRIPT, **environment)
    if is_prebuilt:
        (subdirectory,) = directory.iterdir()
        directory = subdirectory.rename(tmp_path / "sensorpca" / "machine_code")
    (path,) = directory.rglob(pattern)
    content = bytearray(path.read_bytes())
    # Inside the object code, where the pickle around it stays valid.
    start = content.index(b"\x7fELF") + 64 if b"\x7fELF" in content else len(content) // 4
    content[start : start + 256] = b"\xff" * 256
    path.write_bytes(content)
    assert [run_python(SINGLE_KERNEL_SCRIPT, **environment) for _ in range(2)] == [
        "compiled",
        "loaded",
    ]


def test_code_of_another_signature_is_not_loaded(tmp_path):
    environment = create_isolated_environment(tmp_path)
    second_signature = "assert _find_columns_above(np.eye(2, 3, dtype=np.float32), 0.5).sum() == 2"
    run_python(SINGLE_KERNEL_SCRIPT + second_signature, **environment)
    first_path, second_path = sorted(tmp_path.rglob("*.nbc"))
    shutil.copy(second_path, first_path)
    assert [run_python(SINGLE_KERNEL_SCRIPT, **environment) for _ in range(2)] == [
        "compiled",
        "loaded",
    ]


def test_build_requirements_cover_the_precompile_imports():
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text("utf-8"))
    build_requirements = set(project["build-system"]["requires"])
    dependencies = set(project["project"]["dependencies"])
    assert {spec for spec in build_requirements if "setuptools" not in spec} <= dependencies
    runtime_only = {re.split("[<>=]", spec)[0] for spec in dependencies - build_requirements}
    runtime_only -= {"llvmlite", "numpy"}  # installed as dependencies of Numba
    distributions = packages_distributions()
    modules = [
        name for name in distributions if runtime_only & set(map(str.lower, distributions[name]))
    ]
    assert {"polars", "river", "yaml"} <= set(modules)
    code = re.search('PRECOMPILE = """(.*?)"""', (SOURCE.parent / "setup.py").read_text(), re.S)[1]
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    assert run_python(f"{block_imports}{code}print('done')") == "done"


def test_compilation_succeeds_without_a_writable_cache_directory(tmp_path):
    # A regular file at the cache directory's path blocks writes even for root.
    (blocking_file := copy_source(tmp_path) / "monitor" / "faults" / "__pycache__").touch()
    environment = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocking_file))
    assert run_python(SINGLE_KERNEL_SCRIPT, PYTHONPATH=str(tmp_path), **environment) == "compiled"
    assert not list(tmp_path.rglob("*.nb?"))


def test_a_source_change_invalidates_only_this_packages_cache_files(tmp_path):
    source = copy_source(tmp_path)
    cache = tmp_path / "cache"
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(cache)}
    run_python(SINGLE_KERNEL_SCRIPT, **environment)
    before = set(cache.rglob("*.nb?"))
    (cache / "library").mkdir()
    (foreign_file := cache / "library" / "module.function-1.py311.nbi").touch()
    with (source / "stream" / "readings.py").open("a") as file:
        file.write("# changed\n")
    assert run_python(SINGLE_KERNEL_SCRIPT, **environment) == "compiled"
    after = set(cache.rglob("*.nb?"))
    assert foreign_file in after
    assert len(after) == len(before) + 1 > 1
    assert before.isdisjoint(after)


def test_the_checksum_covers_all_compiled_code():
    texts = {file: file.read_text("utf-8") for file in SOURCE.rglob("*.py")}
    directories = {
        file.relative_to(SOURCE).parts[0]
        for file, text in texts.items()
        if re.search("^@compiled", text, re.M)
    }
    assert "pca" in directories
    assert directories <= set(PACKAGES)


def test_precompilation_covers_every_signature_used_in_streaming():
    assert run_python(PRECOMPILE_COVERAGE_SCRIPT) == "True"


def test_a_thread_that_outlives_the_main_one_can_still_learn():
    code = """
import threading
import numpy as np
from sensorpca import OnlinePCA

def learn():
    threading.main_thread().join()
    pca.learn_many(np.random.default_rng(0).random((20, 600)))
    print(pca.loadings.shape)

pca = OnlinePCA(2, refresh_every=10)
threading.Thread(target=learn).start()
"""
    assert run_python(code) == "(600, 2)"
