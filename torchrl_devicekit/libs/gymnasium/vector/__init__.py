"""Gymnasium vector envs, driven so that no transition crosses a reset."""
