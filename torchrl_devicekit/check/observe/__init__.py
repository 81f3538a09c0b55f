"""Watches an env while it runs, and describes what happened as events. The judging is left to ``rules``."""
