"""The incremental model: row buffer, channel membership and refreshes."""
