"""From bytes to cells: decompression, text encodings, and table formats."""
