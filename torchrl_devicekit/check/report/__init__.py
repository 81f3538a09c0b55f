"""What a check returns, and where its rules write meanwhile."""

from torchrl_devicekit.check.report.builder import ReportBuilder
from torchrl_devicekit.check.report.result import CODES, Finding, Report, Severity

__all__ = ["CODES", "Finding", "Report", "ReportBuilder", "Severity"]
