"""The order in which an env is built, inspected and run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_devicekit.check import rules
from torchrl_devicekit.check.observe import events
from torchrl_devicekit.check.observe.crash import Crash
from torchrl_devicekit.check.observe.definitions import definition, gym_definition
from torchrl_devicekit.check.observe.structure import peel
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.runner.isolation import Target
from torchrl_devicekit.check.runner.loops import Loops, plain_loop
from torchrl_devicekit.check.runner.policy import PolicyCaller, prepare
from torchrl_devicekit.check.runner.subject import GYM, Subject
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv


class Stages:
    """Each stage reports its own crash, so that the next still runs."""

    def __init__(self, report: ReportBuilder, subject: Subject, target: Target, policy: Any, steps: int) -> None:
        self.report, self.subject, self.target, self.policy, self.steps = report, subject, target, policy, steps
        self.device = target.device
        self.emit = functools.partial(rules.apply, report)

    def run(self) -> None:
        """Run every stage."""
        with self.target.fallbacks() as fallbacks:
            self._build_and_check()
        self.report.when = "in the steps taken"
        for operator, location in fallbacks.items():
            self.emit(events.FellBack(operator, location))

    def _build_and_check(self) -> None:
        with self._stage("while building the env") as crashes:
            built = self.subject.build(self.device)
        if crashes:
            self._look_underneath(crashes[0].gym_env)
        elif isinstance(built, GYM):
            self._check_gymnasium(built)
        elif isinstance(built, EnvBase) and type(built) is not GymnasiumEnv:
            self._check_torchrl(built, bare=False)
        else:
            self.report.home = self.report.home or definition(getattr(built, "unwrapped", built), ("step",))
            with self._stage("in its spaces") as crashes:
                carried = self.subject.carry(built, self.device)
            if not crashes:
                self._check_torchrl(carried, bare=not isinstance(built, EnvBase))

    @contextlib.contextmanager
    def _stage(self, when: str) -> Iterator[list[Crash]]:
        """Emit an exception in the block as a crash. Yields a list that then holds it."""
        self.report.when = when
        crashes: list[Crash] = []
        try:
            yield crashes
        except (Exception, SystemExit) as error:
            crashes.append(Crash(error, self.device))
            self.emit(crashes[0])

    def _check_gymnasium(self, env: Any) -> None:
        self.report.home = self.report.home or gym_definition(env, "__init__")
        with self._stage("in its spaces") as crashes:
            carried = self.subject.carry(env, self.device)
        with self._stage("in its spaces"):
            prefix = "single_" if isinstance(env, VectorEnv) else ""
            observations, actions = (getattr(env, f"{prefix}{name}_space", None) for name in ("observation", "action"))
            if observations is None or actions is None:
                return
            self.emit(events.SpacesDeclared(observations, actions, gym_definition(env, "__init__")))
        if crashes or not self._check_torchrl(carried, bare=True):
            self._look_underneath(env)
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._check_member(env.unwrapped.env_fns[0])

    def _check_torchrl(self, env: EnvBase, bare: bool) -> bool:
        """Return whether the env got through its steps."""
        report = self.report
        self._inspect("in its specs and state", events.EnvBuilt(env, self.device))
        if isinstance(base := peel(env)[0], ParallelEnv):
            self._check_member(lambda: base.create_env_fn[0](**base.create_env_kwargs[0]))
        policy = None
        with self._stage("while placing the policy"):
            policy = prepare(report, self.emit, self.policy, self.target, env)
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
        """A broken spec may crash one rule, and the others still have their say."""
        for rule in rules.RULES[type(event)]:
            with self._stage(when):
                rule(self.report, event)

    def _loops(self, env: EnvBase, policy: Any, bare: bool) -> Loops:
        return Loops(self.report, self.emit, env, PolicyCaller(env, self.device, policy), bare)

    def _step_through(self, env: EnvBase, policy: Any, bare: bool) -> list[Crash]:
        with self._stage("while placing the policy") as crashes, torch.no_grad():
            self._loops(env, policy, bare).step_through(self.steps)
        return crashes

    def _collect(self, env: EnvBase, policy: Any, bare: bool) -> None:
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

    def _try_collector(self, env: EnvBase, policy: Any, bare: bool) -> Crash | None:
        self.report.when = f"under Collector(device={self.device.type!r})"
        try:
            self._loops(env, policy, bare).collect(self.steps, self.device)
        except (Exception, SystemExit) as error:
            return Crash(error, self.device)
        return None

    def _look_underneath(self, env: Any) -> None:
        if isinstance(env, gymnasium.Env):
            with self._stage("in a plain Gymnasium loop"):
                plain_loop(self.report, self.emit, env, self.steps)

    def _check_member(self, make: Any) -> None:
        """Run one of the workers' envs here, where its faults have lines and its simulator can be recorded."""
        member = Subject(lambda: make())
        try:
            with self._stage("while building a worker's env"):
                env = member.build(self.device)
                if isinstance(env, EnvBase):
                    self._step_through(env, None, bare=False)
                else:
                    self._look_underneath(env)
        finally:
            member.close()
