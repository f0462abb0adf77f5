"""A checksum of the source code, which identifies a version whether or not it is released."""

import glob
import os
import zlib
from functools import cache

# Every package that has compiled code, defines a constant that compiled code uses, or is part of a
# pickled estimator. Subpackages are included.
PACKAGES = ("util", "pca", "expectation", "forecast", "monitor", "stream", "estimators")


@cache
def compute_source_checksum() -> str:
    """Return the sum of the CRC-32s of all modules in `PACKAGES`, as 8 hexadecimal digits."""
    root = os.path.dirname(os.path.dirname(__file__))
    total = 0
    for package in PACKAGES:
        for name in glob.glob(f"{package}/**/*.py", root_dir=root, recursive=True):
            with open(os.path.join(root, name), "rb") as file:
                total += zlib.crc32(file.read())
    return f"{total % 2**32:08x}"
