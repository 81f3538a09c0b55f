"""Keeps the learner's base env closed while workers collect, since it may hold a port, a licence or a robot."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicekit.compat.torchrl_compat import STEP_AND_RESET
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.processes import pickling
from torchrl_devicekit.state import env_state, sub_envs
from torchrl_devicekit.state.snapshot import Snapshot
from torchrl_devicekit.state.values.generators import preserve_global_generators

_METHODS = (*STEP_AND_RESET, "set_seed")


def close_until_used(env: DeviceEnv, make: Callable[[], EnvBase]) -> None:
    """Close the base env of ``env``. Its next reset, step or seed puts the base env of ``make()`` in its place."""
    closed, reopener = list_layers(env)[-1], _Reopener(env, make)
    is_fast = env.stepper is not None and closed not in env.stepper.fallbacks
    vars(closed)[sub_envs.FAST_WHEN_OPEN] = is_fast
    if isinstance(closed, BatchedEnvBase):  # It would start its envs again to reach their state.
        reopener.state, vars(closed)[sub_envs.SPARE] = env_state.save_base_env(closed), True
        vars(closed).update(state_dict=reopener.get_state, load_state_dict=reopener.set_state)
    if not closed.is_closed:
        closed.close()
    vars(closed).update({name: partial(reopener.reopen_and_call, name) for name in _METHODS})


class _Reopener:
    """Answers for the closed base env of ``env``."""

    def __init__(self, env: DeviceEnv, make: Callable[[], EnvBase]) -> None:
        self._env, self._make = env, make
        self.state: env_state.State | None = None

    def __getstate__(self) -> dict[str, object]:
        # The env can still be pickled, though its function may be a lambda.
        return {**vars(self), "_make": pickling.Call(pickle.loads, pickling.dumps(self._make))}

    def get_state(self) -> env_state.State | None:
        return self.state

    def set_state(self, state: env_state.State) -> None:
        self.state = state

    def reopen_and_call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        *_, holder, closed = list_layers(self._env)
        with preserve_global_generators(), _free_transforms(self._env):  # The function may seed the generators.
            opened = list_layers(self._make())[-1]
        for name in (*_METHODS, "state_dict", "load_state_dict", sub_envs.SPARE, sub_envs.FAST_WHEN_OPEN):
            vars(closed).pop(name, None)
        if opened is not closed:
            # The running call, and any transform that has cached its parent, still hold the closed env.
            vars(closed).update({name: getattr(opened, name) for name in _METHODS})
            holder.base_env = opened
        if self.state is not None:
            env_state.load_base_env(opened, self.state, strict=False)
        return getattr(opened, method)(*args, **kwargs)


@contextlib.contextmanager
def _free_transforms(env: DeviceEnv) -> Iterator[None]:
    """Let the env function use the same transform objects again, and then undo whatever it has done to them."""
    with contextlib.ExitStack() as stack:
        layers = list_layers(env)[:-1]
        for layer in layers:
            stack.callback(Snapshot(layer).restore)
        for layer in layers:
            layer.transform.reset_parent()
        yield
