"""The report that a check returns, and the builder to which rules add their findings."""

from torchrl_devicekit.check.report.builder import ReportBuilder
from torchrl_devicekit.check.report.result import CODES, Finding, FindingCode, Report, Severity

__all__ = ["CODES", "Finding", "FindingCode", "Report", "ReportBuilder", "Severity"]
