"""Parses cells as numbers, with a decimal point or comma and optional thousands separators."""

from contextlib import suppress

import numpy as np
import polars as pl

from sensorpca.formats.measures import NULL_MARKERS, UNIT_FACTORS
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.errors import UserError

_DECIMAL_POINT_PATTERN = r"^[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?$"
_DECIMAL_COMMA_PATTERN = r"^[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?$"
_SAMPLE_CELL_COUNT = 20_000
# Lower-case unit suffixes, with the factors that convert them to the internal units.
_UNIT_FACTORS = {unit: UNIT_FACTORS[unit] for unit in ("km/h", "mph", "m/s")} | dict.fromkeys(
    ("kmh", "kph", "veh", "vehicles", "veh/h", "veh/hr", "vph", "kfz", "kfz/h"), 1.0
)
_UNIT_SUFFIX_PATTERN = rf"(?i)^(.*\d)\s*({'|'.join(_UNIT_FACTORS)})$"


class AmbiguousNumberError(UserError):
    """The decimal separator cannot be inferred. `index` is the cell's index in the series."""

    def __init__(self, cell: str, index: int) -> None:
        super().__init__(
            f"the mark in {cell!r} may be for decimals or for thousands; "
            "say how decimals are written with --set layout.decimal=point or comma"
        )
        self.index = index


class NumberReader:
    """Parses one file's numbers. Unambiguous cells determine how one like 1,234 is parsed."""

    def __init__(self, decimal: str | None, separator: str, converts_units: bool = True) -> None:
        """`converts_units` is false if the caller converts, so that "30 mph" stays 30."""
        self._converts_units = converts_units
        # Semicolon delimiters suggest a locale in which 1.234 can be an integer.
        self._points_are_ambiguous = separator == ";"
        self._decimal = decimal
        # Whether the last call had only numbers, with no separator other than a decimal point.
        self.was_last_read_plain = False

    def parse_cells(self, cells: pl.Series) -> tuple[FloatArray, BoolArray]:
        """Return the values (NaN if absent) and the mask of cells with non-numeric text."""
        # Until the decimal separator is known to be a point, only integers can be cast directly.
        is_plain = self._decimal == "point" or cells.dtype != pl.String
        values = cells.cast(pl.Float64 if is_plain else pl.Int64, strict=False).cast(pl.Float64)
        is_text = np.zeros(len(cells), dtype=bool)
        is_cast = values.null_count() == cells.null_count()
        self.was_last_read_plain = is_cast and self._decimal == "point"
        if is_cast:
            return values.to_numpy(), is_text
        is_unparsed = values.is_null() & cells.is_not_null()
        if (
            not self._decimal
            and (unparsed_count := int(is_unparsed.sum())) > 2 * _SAMPLE_CELL_COUNT
        ):
            with suppress(AmbiguousNumberError):  # a sample usually determines the separator
                self.parse_cells(
                    cells.filter(is_unparsed).gather_every(unparsed_count // _SAMPLE_CELL_COUNT)
                )
            if self._decimal:
                return self.parse_cells(cells)
        indices = is_unparsed.arg_true()
        stripped = cells.gather(indices).str.normalize("NFKC").str.strip_chars()
        parsed = self._parse_formatted(stripped, indices)
        parsed = parsed.fill_null(stripped.cast(pl.Float64, strict=False))  # such as inf
        values.scatter(indices, parsed)
        is_blank = stripped.str.to_lowercase().is_in(NULL_MARKERS)
        is_text[indices.to_numpy()] = (parsed.is_null() & ~is_blank).to_numpy()
        return values.to_numpy(), is_text

    def _parse_formatted(self, cells: pl.Series, indices: pl.Series) -> pl.Series:
        """Parse numbers with separators or units. `indices` locates `cells`, for errors."""
        factors = None
        if cells.str.contains(r"\p{L}$").any():
            units = cells.str.extract(_UNIT_SUFFIX_PATTERN, 2).str.to_lowercase()
            factors = units.replace_strict(_UNIT_FACTORS, default=1.0)
            cells = cells.str.replace(_UNIT_SUFFIX_PATTERN, "$1")
        cells = cells.str.replace_all(r"[\s'\u2019](\d{3})\b|\s*%$", "$1")
        cells = cells.str.replace("−", "-", literal=True)
        point_values = cells.str.replace_all(",", "", literal=True).cast(pl.Float64, strict=False)
        comma_values = cells.str.replace_many([".", ","], ["", "."]).cast(pl.Float64, strict=False)
        is_point_format = cells.str.contains(_DECIMAL_POINT_PATTERN) & point_values.is_not_null()
        is_comma_format = cells.str.contains(_DECIMAL_COMMA_PATTERN) & comma_values.is_not_null()
        if not self._decimal:
            if point_majority := int(is_point_format.sum()) - int(is_comma_format.sum()):
                self._decimal = "point" if point_majority > 0 else "comma"
            else:
                is_ambiguous = is_point_format & is_comma_format & (point_values != comma_values)
                is_ambiguous &= cells.str.contains("[.,]" if self._points_are_ambiguous else ",")
                for index in is_ambiguous.arg_true()[:1]:
                    raise AmbiguousNumberError(cells[index], indices[index])
        if self._decimal == "comma":
            is_point_format &= ~is_comma_format
        numbers = pl.select(
            pl.when(is_point_format).then(point_values).when(is_comma_format).then(comma_values)
        ).to_series()
        return numbers * factors if factors is not None and self._converts_units else numbers
