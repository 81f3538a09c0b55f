"""The running statistics of Gymnasium's wrappers, such as ``NormalizeObservation``, as an entry of an env's state."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common import plain_json
from torchrl_devicekit.libs.common.attributes import SubEnvs
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.lasting_state import keeps_statistics, read_statistics, write_statistics
from torchrl_devicekit.state import sub_envs

KEY = "wrapper_statistics"


def save(env: EnvBase) -> dict[str, torch.Tensor]:
    """Return the entry, or nothing if no wrapper keeps statistics. Warn of those that are out of reach."""
    own = {} if (vector := _find_vector_env(env)) is None else read_statistics(vector)
    by_env = sub_envs.run_where_possible(env, read_statistics) if _reaches_statistics(env, "saved") else []
    if not own and not by_env:
        return {}
    text = plain_json.dumps({"vector": own, "sub_envs": by_env})
    return {KEY: torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())}


def load(env: EnvBase, state: Mapping[str, torch.Tensor]) -> None:
    """Give the wrappers that ``env`` has their saved statistics. Sub-envs take them in order, and start over."""
    if KEY not in state:
        return
    saved = plain_json.loads(to_array(state[KEY]).tobytes().decode())
    if (by_env := saved["sub_envs"]) and _reaches_statistics(env, "loaded"):
        reached = sub_envs.find_sub_envs(env)
        reached.run_tasks([partial(write_statistics, by_env[i % len(by_env)]) for i in range(reached.count_envs())])
    if (vector := _find_vector_env(env)) is not None:
        write_statistics(saved["vector"], vector)


def _reaches_statistics(env: EnvBase, verb: str) -> bool:
    """Return whether a wrapper of a sub-env keeps statistics. If one does but is out of reach, warn instead."""
    own = sub_envs.find_sub_envs(env)
    if isinstance(own, SubEnvs):
        if not own.keeps_statistics():
            return False
        if sub_envs.WORKER_POOL not in vars(env):
            with contextlib.suppress(DeviceKitError):
                return any(own.run_tasks([keeps_statistics] * own.count_envs()))
    elif not _names_a_normalizer(list_layers(env)[-1]):
        return False
    warnings.warn(
        f"The statistics of a Gymnasium wrapper, such as NormalizeObservation or NormalizeReward, are not {verb} with "
        "the env's state, since it runs in a collector's worker, an AsyncVectorEnv, a ParallelEnv that was built "
        "already or a process that has ended. Use normalize_obs=True, or torchrl_devicekit's NormalizeReward, in its "
        "place.",
        stacklevel=4,
    )
    return False


def _names_a_normalizer(base: EnvBase) -> bool:
    """No task can run in a ``ParallelEnv`` that the user built, but it prints its envs' Gymnasium wrappers."""
    return isinstance(base, ParallelEnv) and bool(re.search(r"<Normalize(Observation|Reward)<", repr(base)))


def _find_vector_env(env: EnvBase) -> object:
    """Return the outermost vector wrapper, if there is one."""
    base = list_layers(env)[-1]
    return next(iter(base.runner.batch.wrappers or ()), None) if isinstance(base, HostEnv) else None
