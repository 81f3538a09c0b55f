"""The steps of one batch, with the policy on either side of the boundary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.host_copy import HostCopy, lives_on_host
from torchrl_devicekit.collect.twin import Twin, obstacle, resume
from torchrl_devicekit.devices import HOST, host_default, is_host
from torchrl_devicekit.env import DeviceEnv, general
from torchrl_devicekit.transfer import Mirror, move_tensordict
from torchrl_devicekit.upstream import Policy


@dataclass
class Job:
    """What to collect."""

    #: ``None`` for random actions.
    policy: Policy | None
    #: The input of the first step, on any device.
    start: TensorDictBase
    steps: int
    #: Whether to start new episodes first.
    reset: bool


#: The steps, each entry on either side, and the input of the step after them.
Outcome = tuple[TensorDictBase, TensorDictBase]


class Actor:
    """Runs jobs on an env, with a host copy of the policy if ``on_host``."""

    def __init__(self, env: EnvBase, on_host: bool) -> None:
        self._env, self._on_host, self._twin = env, on_host, Twin(env)

    def run(self, job: Job) -> Outcome:
        """Collect, and leave in the policy and the env whatever state that has changed."""
        env = self._env
        if not self._on_host or (is_host(env.device) and isinstance(env, DeviceEnv)):
            return _run(env, job.policy, job)
        if obstacle(env) is None:
            job = replace(job, start=move_tensordict(job.start, HOST))
            with self._twin() as twin:
                resume(twin, job.start)
                return self._with_host_policy(twin, job, lambda policy: policy)
        if is_host(env.device):
            return _run(env, job.policy, job)
        return self._with_host_policy(env, job, lambda policy: _across(policy, env.device))

    def _with_host_policy(self, env: EnvBase, job: Job, adapt: Callable[[Policy], Policy]) -> Outcome:
        if job.policy is None:
            return _run(env, None, job)
        if is_host(self._env.device) or lives_on_host(job.policy):
            return _run(env, adapt(job.policy), job)
        copy = HostCopy(job.policy) if env is self._env else HostCopy(job.policy, self._env, env)
        outcome = _run(env, adapt(copy.value), job)
        copy.write_back(self._env.device)
        return outcome


def _run(env: EnvBase, policy: Policy | None, job: Job) -> Outcome:
    start = job.start if env.device is None else move_tensordict(job.start, env.device)
    if job.reset:
        start.update(env.reset())
    policy = env.rand_action if policy is None else policy
    lean = env.lean if isinstance(env, DeviceEnv) else None
    run = partial(general.run, env) if lean is None else lean.run
    return run(policy, start, job.steps, stop_at_done=False, continues=True)


def _across(policy: Policy, device: torch.device) -> Policy:
    """A host policy for an env that has to step on ``device``."""
    mirror = Mirror()

    def act(tensordict: TensorDictBase) -> TensorDictBase:
        given = mirror.send_tensordict(tensordict, HOST)
        with host_default():
            result = policy(given)
        return move_tensordict(given if result is None else result, device, mirror)

    return act
