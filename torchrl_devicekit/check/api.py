"""``check_env``."""

from __future__ import annotations

from torchrl_devicekit.check.report import Report, ReportBuilder
from torchrl_devicekit.check.runner.checker import Checker
from torchrl_devicekit.check.runner.isolation import isolate
from torchrl_devicekit.check.runner.policy import GivenPolicy, require_policy
from torchrl_devicekit.check.runner.subject import BadCall, Subject
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import DeviceLike


def check_env(
    env: object, *, device: DeviceLike = "mps", policy: GivenPolicy | None = None, steps: int = 200
) -> Report:
    """Run an env on a device, and report every fault that shows.

    A device that the machine lacks is simulated. A crash in the env or the policy becomes a finding, and is not raised.
    The global random generators are seeded for the check, and restored after it.

    The check cannot see everything:

    - A key that one of your transforms rewrites is compared with its spec, but not with what the base env emitted.
    - The raw values of PettingZoo, VMAS, EnvPool and ALE's vector env are not read, only what ``make_env`` makes of
      them.
    - For a ``ParallelEnv`` or an ``AsyncVectorEnv``, one more sub-env is built and checked in this process.
    - ``thread-race``, an operator that falls back to the CPU, and most kinds of ``unsafe-copy`` show only on a
      simulated device.

    A fault is only a warning if this device can bear it, if ``make_env`` repairs it, or if nothing has crashed on it
    yet. So are ``state-lost``, an extra key of a TorchRL env, a loss of precision below 1e-5, and a ``policy-device``
    finding for a module that was built before the simulated device existed.

    Args:
        env: Anything that ``make_env`` takes: a Gymnasium id, an env, or a function that returns one. The function is
            called once the device exists, and gets it if it requires an argument ``device``. A TorchRL env is copied;
            any other env is seeded, stepped and left open.
        device: ``"mps"``, ``"cuda"``, ``"xpu"``, ``"cpu"`` or ``"auto"``. Only the first two can be simulated.
        policy: A module, which is copied; a function of a tensordict or of an observation; or a function without
            arguments that returns one of those. With ``None``, actions are sampled from the spec.
        steps: The length of each of the two runs, one step by step and one under a stock ``Collector``. The first goes
            on to five times this length while no episode has ended.

    Returns:
        The report. It is true if no finding is an error, and prints as text.

    Raises:
        DeviceKitError: If the call itself is wrong, such as an unknown id or a ``policy`` that is not callable.

    Example:
        >>> report = check_env("Pendulum-v1", device="cpu", steps=10)
        >>> report.ok, report.findings
        (True, [])
    """
    require_count("steps", steps)
    require_policy(policy)
    subject = Subject(env)
    found = ReportBuilder(subject.location)
    try:
        with isolate(device) as target:
            try:
                Checker(found, subject, target, policy, int(steps)).run()
            finally:
                subject.close()
    except BadCall as bad:
        raise bad.error from bad.error.__cause__
    name = target.device.type if not target.device.index else str(target.device)
    return Report(subject.name, name, target.simulated, found.findings, found.steps, found.episodes, found.notes)
