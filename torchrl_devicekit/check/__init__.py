"""Find an env's Mac and GPU faults, on the real device or on a simulated one.

``runner`` runs the env and emits the events that ``observe`` defines. Each function in ``rules`` looks at one type of
event, and adds findings to the ``report``. Imports go in the order ``runner``, ``rules``, ``report``, ``observe``.
"""

from torchrl_devicekit.check.report import CODES, Finding, Report
from torchrl_devicekit.check.runner.checker import check_env

__all__ = ["CODES", "Finding", "Report", "check_env"]
