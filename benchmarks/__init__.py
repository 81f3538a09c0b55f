"""Benchmarks; run them with ``scripts/benchmark``."""
