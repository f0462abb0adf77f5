"""The repair list, from stored availability and incidents."""
