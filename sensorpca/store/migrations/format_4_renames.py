FIELD_RENAMES: dict[str, dict[str, str]] = {}
