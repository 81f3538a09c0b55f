"""Find an env's Mac and GPU faults, on the real device or on a simulated one."""

from torchrl_devicekit.check.api import check_env
from torchrl_devicekit.check.report import CODES, Finding, Report

__all__ = ["CODES", "Finding", "Report", "check_env"]
