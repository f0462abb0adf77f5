"""From readings to results: the assembler and the reducer. No I/O, no clock."""
