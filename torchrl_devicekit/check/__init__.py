"""Find an env's Mac and GPU faults, on the real device or on a simulated one.

``runner`` runs the env, and emits the events of ``observe``. ``rules`` turns events into the findings of ``report``.
Imports point along that order: ``runner``, ``rules``, ``report``, ``observe``.
"""

from torchrl_devicekit.check.api import check_env
from torchrl_devicekit.check.report import CODES, Finding, Report

__all__ = ["CODES", "Finding", "Report", "check_env"]
