"""Collecting in worker processes."""
