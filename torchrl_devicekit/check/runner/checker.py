"""``check_env``, and the order in which it builds, inspects and runs an env."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_devicekit.check import rules
from torchrl_devicekit.check.observe import events
from torchrl_devicekit.check.observe.crash import Crash
from torchrl_devicekit.check.observe.definitions import locate_definition, locate_gym_method
from torchrl_devicekit.check.observe.structure import unwrap
from torchrl_devicekit.check.report import Report, ReportBuilder
from torchrl_devicekit.check.runner.isolation import Target, isolate
from torchrl_devicekit.check.runner.loops import EnvRunner, run_plain_loop
from torchrl_devicekit.check.runner.policy import GivenPolicy, PolicyCaller, place_policy
from torchrl_devicekit.check.runner.subject import GYM, BadCall, Subject
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import DeviceLike, is_host
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv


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
    if policy is not None and not callable(policy):
        raise DeviceKitError(
            f"policy is {policy!r:.60}, expected a module, a function of a tensordict or of an observation, "
            "or a function without arguments that returns one of those."
        )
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


class Checker:
    """Runs one check from start to end. A crash in one phase becomes a finding, and the next phase still runs."""

    def __init__(
        self, report: ReportBuilder, subject: Subject, target: Target, policy: GivenPolicy | None, steps: int
    ) -> None:
        self.report, self.subject, self.target, self.policy, self.steps = report, subject, target, policy, steps
        self.device = target.device
        self.emit = functools.partial(rules.apply_rules, report)

    def run(self) -> None:
        """Run every phase."""
        self._build_and_check()
        self.report.when = "in the steps taken"
        for operator, location in self.target.fallbacks.items():
            self.emit(events.FellBack(operator, location))

    def _build_and_check(self) -> None:
        with self._catch_crash("while building the env") as crashes:
            built = self.subject.build(self.device)
        if crashes:
            self._check_unwrapped(crashes[0].gym_env)
        elif isinstance(built, GYM):
            self._check_gymnasium(built)
        elif isinstance(built, EnvBase) and type(built) is not GymnasiumEnv:
            self._check_torchrl(built, bare=False)
        else:
            inner = getattr(built, "unwrapped", built)
            self.report.env_location = self.report.env_location or locate_definition(inner, ("step",))
            with self._catch_crash("in its spaces") as crashes:
                wrapped = self.subject.wrap(built, self.device)
            if not crashes:
                self._check_torchrl(wrapped, bare=not isinstance(built, EnvBase))

    @contextlib.contextmanager
    def _catch_crash(self, when: str) -> Iterator[list[Crash]]:
        """Catch an exception in the block, and emit it as a ``Crash``. The yielded list then holds that."""
        self.report.when = when
        crashes: list[Crash] = []
        try:
            yield crashes
        except (Exception, SystemExit) as error:
            crashes.append(Crash(error, self.device))
            self.emit(crashes[0])

    def _check_gymnasium(self, env: gymnasium.Env | VectorEnv) -> None:
        self.report.env_location = self.report.env_location or locate_gym_method(env, "__init__")
        with self._catch_crash("in its spaces") as crashes:
            wrapped = self.subject.wrap(env, self.device)
        with self._catch_crash("in its spaces"):
            prefix = "single_" if isinstance(env, VectorEnv) else ""
            observations, actions = (getattr(env, f"{prefix}{name}_space", None) for name in ("observation", "action"))
            if observations is None or actions is None:
                return
            self.emit(events.SpacesDeclared(observations, actions, locate_gym_method(env, "__init__")))
        if crashes or not self._check_torchrl(wrapped, bare=True):
            self._check_unwrapped(env)
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._check_sub_env(env.unwrapped.env_fns[0])

    def _check_torchrl(self, env: EnvBase, bare: bool) -> bool:
        """Check a TorchRL env, and return whether it got through its steps."""
        report = self.report
        self._inspect("in its specs and state", events.EnvBuilt(env, self.device))
        if isinstance(base := unwrap(env)[0], ParallelEnv):
            self._check_sub_env(lambda: base.create_env_fn[0](**base.create_env_kwargs[0]))
        policy = None
        with self._catch_crash("while placing the policy"):
            policy = place_policy(report, self.emit, self.policy, self.target, env)
        crashes = self._step_through(env, policy, bare)
        if crashes and policy is not None and (crashes[0].in_policy or report.just_found("illegal-action")):
            report.note("The policy failed, so the env was run with random actions.")
            policy = None
            crashes = self._step_through(env, policy, bare)
        self._inspect("after its steps", events.EnvRan(env, self.device))
        if not crashes or (is_host(env.device) and not is_host(self.device) and not report.has(["float64"])):
            self._collect(env, policy, bare)
        return not crashes

    def _inspect(self, when: str, event: object) -> None:
        """Apply each rule for ``event`` by itself: if a broken spec crashes one, the others still run."""
        for rule in rules.RULES[type(event)]:
            with self._catch_crash(when):
                rule(self.report, event)

    def _make_runner(self, env: EnvBase, policy: GivenPolicy | None, bare: bool) -> EnvRunner:
        return EnvRunner(self.report, self.emit, env, PolicyCaller(env, self.device, policy), bare)

    def _step_through(self, env: EnvBase, policy: GivenPolicy | None, bare: bool) -> list[Crash]:
        with self._catch_crash("while placing the policy") as crashes, torch.no_grad():
            self._make_runner(env, policy, bare).step_through(self.steps)
        return crashes

    def _collect(self, env: EnvBase, policy: GivenPolicy | None, bare: bool) -> None:
        moves = is_host(env.device) and not is_host(self.device)
        crash = self._try_collector(env, policy, bare)
        if crash and moves:
            # State that the first run made on the host may be to blame, and a user's Collector gets a new env.
            with contextlib.suppress(Exception, SystemExit):
                env = self.subject.build(self.device)
                crash = self._try_collector(env, policy, bare)
        if crash is None:
            self._inspect(self.report.when, events.EnvRan(env, self.device))
        else:
            crash.moved = env
            self.emit(crash)

    def _try_collector(self, env: EnvBase, policy: GivenPolicy | None, bare: bool) -> Crash | None:
        self.report.when = f"under Collector(device={self.device.type!r})"
        try:
            self._make_runner(env, policy, bare).collect(self.steps, self.device)
        except (Exception, SystemExit) as error:
            return Crash(error, self.device)
        return None

    def _check_unwrapped(self, env: object) -> None:
        if isinstance(env, gymnasium.Env):
            with self._catch_crash("in a plain Gymnasium loop"):
                run_plain_loop(self.report, self.emit, env, self.steps)

    def _check_sub_env(self, make: Callable[[], object]) -> None:
        """Build and run one env of a parallel batch in this process, where it can be monitored."""
        sub_env = Subject(lambda: make())
        try:
            with self._catch_crash("while building a worker's env"):
                env = sub_env.build(self.device)
                if isinstance(env, EnvBase):
                    self._step_through(env, None, bare=False)
                else:
                    self._check_unwrapped(env)
        finally:
            sub_env.close()
