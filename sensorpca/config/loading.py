"""Builds a validated `Config` from a YAML file, `--set` overrides and `--format`."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sensorpca.config.parsing import MAX_BYTES, parse_yaml
from sensorpca.config.schema import AreaConfig, Config
from sensorpca.formats.layouts import load_shipped_layout
from sensorpca.util.durations import Duration
from sensorpca.util.errors import UserError
from sensorpca.util.register import REGISTER_COLUMNS, Register

Tree = dict[str, Any]


def load_config(
    path: Path | None = None, overrides: Sequence[str] = (), layout: str | None = None
) -> Config:
    tree = _read_config_file(path) if path else {}
    for override in overrides:
        tree = _merge_trees(tree, _parse_override(override))
    try:
        if layout:
            tree = _merge_trees({"layout": msgspec.to_builtins(load_shipped_layout(layout))}, tree)
        # A layout supplies defaults for `timezone` and `detectors`, which the user's keys override.
        layout_section = _get_section(tree, "layout")
        keys = [key for key in ("timezone", "detectors") if layout_section.get(key)]
        tree = _merge_trees({key: layout_section[key] for key in keys}, tree)
        shared = {key: tree[key] for key in AreaConfig.__struct_encode_fields__ if key in tree}
        for name, area in _get_section(tree, "areas").items():
            tree["areas"][name] = _merge_area_settings(shared, {} if area is None else area)
        tree = _resolve_registers(tree, {})
        tree = _normalize_value(tree, msgspec.inspect.type_info(Config), "")
        return msgspec.convert(tree, Config, strict=False, dec_hook=_decode_duration)
    except msgspec.ValidationError as error:
        reason, _, key_path = str(error).partition(" - at `$.")
        key_path = key_path.rstrip("`").replace("[...]", ".*")
        raise UserError(
            f"config: {key_path}: {reason}" if key_path else f"config: {reason}"
        ) from None


def _resolve_registers(tree: Tree, registers: dict[object, Register]) -> Tree:
    """Replace `detectors.register` and `register_columns` by the file's content, in areas too.

    The config then no longer depends on the file. `registers` caches each file by its name and
    column mapping.
    """
    if detectors := dict(_get_section(tree, "detectors")):
        columns = _parse_register_columns(detectors.pop("register_columns", None))
        if (file := detectors.get("register")) is not None:
            if not isinstance(file, str):
                raise UserError(
                    "config: detectors.register must name a file, such as detectors.csv"
                )
            from sensorpca.logs.register import read_register  # slow to import

            if (cache_key := (file, *columns.items())) not in registers:
                registers[cache_key] = read_register(file, columns)
            detectors["register"] = registers[cache_key]
        tree = tree | {"detectors": detectors}
    if areas := _get_section(tree, "areas"):
        tree["areas"] = {
            name: _resolve_registers(area, registers) if isinstance(area, dict) else area
            for name, area in areas.items()
        }
    return tree


def _parse_register_columns(value: Any) -> dict[str, str]:
    """Headings by register column. A null heading leaves the column to its default headings."""
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(
        key in REGISTER_COLUMNS and isinstance(heading, str | int | None)
        for key, heading in value.items()
    ):
        raise UserError(
            f"config: detectors.register_columns must map any of {', '.join(REGISTER_COLUMNS)}"
            " to a heading, as in {detector: Site, name: Street}"
        )
    return {key: str(heading) for key, heading in value.items() if heading is not None}


def _merge_area_settings(shared: Tree, area: Any) -> Any:
    """Merge `area` over the `shared` settings. Only the `planned` lists are concatenated."""
    match shared, area:
        case {"planned": list(shared_entries)}, {"planned": list() | None as area_entries}:
            area = area | {"planned": shared_entries + (area_entries or [])}
    return _merge_trees(shared, area)


def _decode_duration(_: type, text: object) -> Duration:
    return Duration.parse(text)


def _get_section(tree: Tree, key: str) -> Tree:
    section = tree.get(key)
    return section if isinstance(section, dict) else {}


def _read_config_file(path: Path) -> Tree:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config")
    tree = parse_yaml(data, str(path))
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, as in configs/example.yaml")
    return tree or {}


def _parse_override(text: str) -> Any:
    """Parse `key.path=value` into nested dicts."""
    keys, equals, value = text.partition("=")
    if not equals:
        raise UserError("--set takes key.path=value, as in --set model.components=10")
    tree = parse_yaml(value, f"--set {keys}")
    for key in reversed(keys.strip().split(".")):
        tree = {key: tree}
    return tree


def _merge_trees(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {key: _merge_trees(base.get(key), value) for key, value in update.items()}


def _normalize_value(value: Any, type_info: msgspec.inspect.Type, path: str) -> Any:
    """Return `value` with choices in lower case, and without nulls in non-nullable fields.

    A dropped null takes the field's default. Raises UserError for an unknown key, with a
    suggestion. `path` is the dotted key prefix for that message.
    """
    match type_info, value:
        case msgspec.inspect.UnionType(types=member_types), _:
            for member_type in member_types:
                value = _normalize_value(value, member_type, path)
        case msgspec.inspect.LiteralType(values=choices), str() if value.lower() in choices:
            return value.lower()
        case msgspec.inspect.VarTupleType(item_type=item_type), list():
            return [_normalize_value(entry, item_type, path) for entry in value]
        case msgspec.inspect.DictType(value_type=item_type), dict():
            return {
                str(key): _normalize_value(entry, item_type, f"{path}{key}.")
                for key, entry in value.items()
            }
        case msgspec.inspect.StructType(fields=fields), dict():
            field_types = {field.encode_name: field.type for field in fields}
            for key in value.keys() - field_types.keys():
                hint = _format_key_hint(str(key), type_info, path)
                raise UserError(f"config: unknown key {path}{key}; {hint}")
            return {
                key: _normalize_value(entry, field_types[key], f"{path}{key}.")
                for key, entry in value.items()
                if entry is not None or _is_nullable(field_types[key])
            }
    return value


def _is_nullable(type_info: msgspec.inspect.Type) -> bool:
    return isinstance(type_info, msgspec.inspect.UnionType) and type_info.includes_none


def _format_key_hint(key: str, type_info: msgspec.inspect.StructType, path: str) -> str:
    # The key may be at the wrong level, so keys of nested sections are candidates too.
    paths_by_key = {
        nested_field.encode_name: f"{field.encode_name}.{nested_field.encode_name}"
        for field in type_info.fields
        for nested_field in getattr(field.type, "fields", ())
    } | {field.encode_name: field.encode_name for field in type_info.fields}
    if matches := difflib.get_close_matches(re.sub(r"\W", "_", key.lower()), paths_by_key, n=1):
        return f"did you mean {path}{paths_by_key[matches[0]]}?"
    return f"the keys here are {', '.join(field.encode_name for field in type_info.fields)}"
