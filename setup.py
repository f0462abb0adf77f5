"""Precompiles the Numba kernels at install time, so that the first run need not compile them.

All other build settings are in pyproject.toml. If the machine code is incompatible, as on another
CPU, Numba compiles on first use.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PRECOMPILE = """
from sensorpca.estimators.features import precompile_features
from sensorpca.stream.precompile import precompile_stream

precompile_stream()
precompile_features()
"""


class BuildWithMachineCode(build_py):
    def run(self):
        super().run()
        root = Path(__file__).parent if self.editable_mode else Path(self.build_lib)
        output_directory = root / "sensorpca" / "machine_code"
        shutil.rmtree(output_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache_directory:
            command = [sys.executable, "-B", "-c", PRECOMPILE]
            result = subprocess.run(
                command, cwd=root, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            )
            if result.returncode:
                self.warn("precompilation failed, so Numba will compile on first use")
            output_directory.mkdir()
            for path in Path(cache_directory).rglob("*.nb[ic]"):
                shutil.copy(path, output_directory)


setup(cmdclass={"build_py": BuildWithMachineCode})
