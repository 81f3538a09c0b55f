"""A base env for each env library."""
