"""Invertible transforms that are applied to the readings before PCA.

The moments are those of transformed values. `Filler` and `Basis` apply the transform themselves, so
all other code works in raw units. The fixed transforms are odd functions, and therefore defined and
invertible for negative values too.
"""

from typing import Any, Literal

import msgspec
import numpy as np

from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.errors import UserError

TransformName = Literal["none", "sqrt", "log", "box-cox"]

_MAX_LOG_VALUE = 100  # keeps an extreme estimate, and its square, finite


class Power(msgspec.Struct, frozen=True, tag=True):
    exponent: float

    def forward(self, raw: FloatArray) -> FloatArray:
        return _apply_signed_power(raw, self.exponent)

    def inverse(self, values: FloatArray) -> FloatArray:
        return _apply_signed_power(values, 1 / self.exponent)

    def to_record(self) -> dict[str, Any]:
        """Return the fields that a published basis needs in addition to mean and scale."""
        return {} if self.exponent == 1 else {"transform": "power", "power": self.exponent}


class Log(msgspec.Struct, frozen=True, tag=True):
    """log(1 + x), because detectors often read zero."""

    def forward(self, raw: FloatArray) -> FloatArray:
        return np.copysign(np.log1p(np.abs(raw)), raw)

    def inverse(self, values: FloatArray) -> FloatArray:
        return np.copysign(np.expm1(np.minimum(np.abs(values), _MAX_LOG_VALUE)), values)

    def to_record(self) -> dict[str, Any]:
        return {"transform": "log"}


class BoxCox(msgspec.Struct, frozen=True, tag=True):
    """((x + shift)^power − 1) / power, with each channel's own shift and power."""

    power: FloatArray  # never exactly zero
    shift: FloatArray

    def forward(self, raw: FloatArray) -> FloatArray:
        logs = np.log(np.maximum(raw + self.shift, 1e-30))
        return np.expm1(self.power * logs) / self.power

    def inverse(self, values: FloatArray) -> FloatArray:
        logs = np.log1p(np.maximum(self.power * values, 1e-15 - 1)) / self.power
        return np.exp(np.minimum(logs, _MAX_LOG_VALUE)) - self.shift

    def to_record(self) -> dict[str, Any]:
        return {"transform": "box-cox", "power": self.power.tolist(), "shift": self.shift.tolist()}


Transform = Power | Log | BoxCox
IDENTITY = Power(1)


def create_fixed_transform(setting: TransformName | float) -> Transform:
    if setting == "box-cox":
        raise UserError(
            "box-cox is fitted to a whole log, so only `fit` has it: choose sqrt, log or a power"
        )
    if isinstance(setting, str):
        return Log() if setting == "log" else Power(0.5) if setting == "sqrt" else IDENTITY
    return Power(setting)


def select_transform_columns(transform: Transform, columns: BoolArray | IntArray) -> Transform:
    if isinstance(transform, BoxCox):
        return BoxCox(transform.power[columns], transform.shift[columns])
    return transform


def convert_to_raw_units(
    transform: Transform, centre: FloatArray, std: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Convert a centre and standard deviation from transformed to raw units."""
    if transform == IDENTITY:
        return centre, std
    width = transform.inverse(centre + std) - transform.inverse(centre - std)
    return transform.inverse(centre), np.maximum(width / 2, 1e-150)  # positive, also if squared


def _apply_signed_power(values: FloatArray, exponent: float) -> FloatArray:
    return values if exponent == 1 else np.copysign(np.abs(values) ** exponent, values)
