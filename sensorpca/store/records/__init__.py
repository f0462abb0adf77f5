"""The stored history of each area: reading, revision, renaming and retention."""
