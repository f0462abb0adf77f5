"""Live interval assembly: buffers readings and decides when an interval closes."""
