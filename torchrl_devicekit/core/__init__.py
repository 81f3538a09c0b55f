"""Devices, dtypes, transfers, flat dicts and argument checks."""
