"""The SQLite store of a daemon or a replay, and the files exported from it."""
