"""``check_env``."""

from __future__ import annotations

from typing import Any

from torchrl_devicekit.check.report import Report, ReportBuilder
from torchrl_devicekit.check.runner.isolation import isolated
from torchrl_devicekit.check.runner.policy import require_policy
from torchrl_devicekit.check.runner.stages import Stages
from torchrl_devicekit.check.runner.subject import BadCall, Subject
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import DeviceLike


def check_env(env: Any, *, device: DeviceLike = "mps", policy: Any = None, steps: int = 200) -> Report:
    """Run an env on ``device``, simulated if the machine lacks it, and report every fault that shows.

    ``env`` is what ``make_env`` takes: an id, an env, or a callable that returns one, which is called once the
    device exists, and given it if it requires ``device``. ``policy`` is a module, which is copied, a function of a
    tensordict or observation, or a callable that builds either. A crash is a finding; only a bad call raises.

    >>> report = check_env("Pendulum-v1", device="cpu", steps=10)
    >>> report.ok, report.findings
    (True, [])
    """
    require_count("steps", steps)
    require_policy(policy)
    subject = Subject(env)
    found = ReportBuilder(subject.location)
    try:
        with isolated(device) as target:
            try:
                Stages(found, subject, target, policy, int(steps)).run()
            finally:
                subject.close()
    except BadCall as bad:
        raise bad.error from bad.error.__cause__
    name = target.device.type if not target.device.index else str(target.device)
    return Report(subject.name, name, target.simulated, found.findings, found.steps, found.episodes, found.notes)
