"""Output files: atomic writing, manifests, export and archive merging."""
