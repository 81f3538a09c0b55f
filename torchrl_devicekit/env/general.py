"""The general path: a rollout through an env's public methods, whatever its transforms."""

from __future__ import annotations

from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchrl_devicekit import upstream
from torchrl_devicekit.upstream import Policy


def run(
    env: EnvBase, policy: Policy, start: TensorDictBase, steps: int, *, stop_at_done: bool, continues: bool
) -> tuple[TensorDictBase, TensorDictBase | None]:
    """Act for ``steps`` steps. If the run ``continues`` later, also return the input of its next step.

    Unlike the stock loop it asks ``env.any_done``, which may know the answer without waiting for the device.
    """
    stored = []
    following: TensorDictBase = start
    for remaining in reversed(range(steps)):
        result = policy(following)
        if result is not following and result is not None:
            following.update(result)
        if continues or (remaining and not stop_at_done):
            stepped, following = env.step_and_maybe_reset(following)
        else:
            stepped, following = upstream.advance(env, env.step(following))
        stored.append(stepped)
        if stop_at_done and env.any_done(following):
            break
    return TensorDict.maybe_dense_stack(stored, start.ndim), following if continues else None
