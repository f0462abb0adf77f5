"""The partitioned table that the analyses read: its construction, screening and statistics."""
