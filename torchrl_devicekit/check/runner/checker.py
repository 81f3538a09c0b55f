"""The order in which an env is built, inspected and run."""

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
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.runner.isolation import Target
from torchrl_devicekit.check.runner.loops import EnvRunner, run_plain_loop
from torchrl_devicekit.check.runner.policy import GivenPolicy, PolicyCaller, place_policy
from torchrl_devicekit.check.runner.subject import GYM, Subject
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv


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
