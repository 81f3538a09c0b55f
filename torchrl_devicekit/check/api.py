"""``check_env``: the order in which an env is put through its paces."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_devicekit.arguments import require_count
from torchrl_devicekit.check import spaces, static
from torchrl_devicekit.check.anatomy import peel
from torchrl_devicekit.check.crashes import Crash, explain, explain_move, reporting
from torchrl_devicekit.check.drive import Driver, plain_loop
from torchrl_devicekit.check.isolation import Target, isolated
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import gym_definition
from torchrl_devicekit.check.policy import Actor, prepare, require_policy
from torchrl_devicekit.check.report import Report
from torchrl_devicekit.check.subject import GYM, BadCall, Subject
from torchrl_devicekit.devices import DeviceLike, is_host
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.factory import make_env
from torchrl_devicekit.gym import GymnasiumEnv


def check_env(env: Any, *, device: DeviceLike = "mps", policy: Any = None, steps: int = 200) -> Report:
    """Run an env on ``device``, simulated if the machine lacks it, and report every fault that shows.

    ``env`` is an id, a Gymnasium env, or a callable that returns a Gymnasium or TorchRL env; it is called once the
    device exists, and given it if it requires ``device``. ``policy`` is a module, which is copied, a function of a
    tensordict or observation, or a callable that builds either. A crash is a finding; only a bad call raises.

    >>> report = check_env("Pendulum-v1", device="cpu", steps=10)
    >>> report.ok, report.findings
    (True, [])
    """
    require_count("steps", steps)
    require_policy(policy)
    subject = Subject(env)
    journal = Journal(subject.location)
    try:
        with isolated(device) as target:
            try:
                _Check(journal, subject, target, policy, int(steps)).run()
            finally:
                subject.close()
    except BadCall as bad:
        raise bad.error from bad.error.__cause__
    name = target.device.type if not target.device.index else str(target.device)
    return Report(
        subject.name, name, target.simulated, journal.findings, journal.steps, journal.episodes, journal.notes
    )


class _Check:
    """Each stage reports its own crash, so that the next still runs."""

    def __init__(self, journal: Journal, subject: Subject, target: Target, policy: Any, steps: int) -> None:
        self.journal, self.subject, self.target, self.policy, self.steps = journal, subject, target, policy, steps
        self.device = target.device

    def run(self) -> None:
        with self._stage("while building the env") as crashes:
            built = self.subject.build(self.device)
        if crashes:
            self._look_underneath(crashes[0].gym_env)
        elif isinstance(built, GYM):
            self._check_gymnasium(built)
        else:
            self._check_torchrl(make_env(built, device=self.device) if type(built) is GymnasiumEnv else built, False)

    def _stage(self, when: str) -> Any:
        return reporting(self.journal, self.device, when)

    def _check_gymnasium(self, env: Any) -> None:
        self.journal.home = self.journal.home or gym_definition(env, "__init__")
        with self._stage("in its spaces") as crashes:
            carried = make_env(env, device=self.device)
        with self._stage("in its spaces"):
            prefix = "single_" if isinstance(env, VectorEnv) else ""
            observations, actions = (getattr(env, f"{prefix}{name}_space", None) for name in ("observation", "action"))
            if observations is None or actions is None:
                return
            spaces.check_declared(self.journal, observations, actions, gym_definition(env, "__init__"))
        if crashes or not self._check_torchrl(carried, bare=True):
            self._look_underneath(env)
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._check_member(env.unwrapped.env_fns[0])

    def _check_torchrl(self, env: EnvBase, bare: bool) -> bool:
        """Return whether the env got through its steps."""
        journal = self.journal
        for rule in (static.check_specs, static.check_state):
            with self._stage("in its specs and state"):
                rule(journal, env, self.device)
        with self._stage("in its specs and state"):
            static.check_keys(journal, env)
        if isinstance(base := peel(env)[0], ParallelEnv):
            self._check_member(lambda: base.create_env_fn[0](**base.create_env_kwargs[0]))
        policy = None
        with self._stage("while placing the policy"):
            policy = prepare(journal, self.policy, self.target, env)
        crashes = self._step_through(env, policy, bare)
        if crashes and policy is not None and (crashes[0].in_policy or journal.just_found("illegal-action")):
            journal.note("The policy failed, so the env was run with random actions.")
            policy = None
            crashes = self._step_through(env, policy, bare)
        with self._stage("after its steps"):
            static.check_state(journal, env, self.device)
            static.check_saved_state(journal, env)
        if not crashes or (is_host(env.device) and not is_host(self.device) and not journal.has(["float64"])):
            self._collect(env, policy, bare)
        return not crashes

    def _step_through(self, env: EnvBase, policy: Any, bare: bool) -> list[Crash]:
        with self._stage("while placing the policy") as crashes, torch.no_grad():
            Driver(self.journal, env, Actor(env, self.device, policy), bare).step_through(self.steps)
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
            with self._stage(self.journal.when):
                static.check_state(self.journal, env, self.device)
        elif isinstance(env, DeviceEnv) or not explain_move(self.journal, env, crash):
            explain(self.journal, self.device, crash)

    def _try_collector(self, env: EnvBase, policy: Any, bare: bool) -> Crash | None:
        self.journal.when = f"under Collector(device={self.device.type!r})"
        try:
            Driver(self.journal, env, Actor(env, self.device, policy), bare).collect(self.steps, self.device)
        except (Exception, SystemExit) as error:
            return Crash(error)
        return None

    def _look_underneath(self, env: Any) -> None:
        if isinstance(env, gymnasium.Env):
            with self._stage("in a plain Gymnasium loop"):
                plain_loop(self.journal, env, self.steps)

    def _check_member(self, make: Any) -> None:
        """Run one of the workers' envs here, where its faults have lines and its simulator can be tapped."""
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
