"""The running statistics of Gymnasium's wrappers, such as ``NormalizeObservation``, as an entry of an env's state."""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, run_on_layers
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.state.simulators.lasting_state import SavedState, read_statistics, write_statistics
from torchrl_devicekit.state.values import plain_data

KEY = "wrapper_statistics"


def save(env: EnvBase) -> dict[str, torch.Tensor]:
    """Return the entry, or nothing if no wrapper keeps statistics. Warn of those that are out of reach."""
    own, by_env = read_statistics(_list_vector_wrappers(env)), _read_sub_envs(env, "saved")
    if not own and not by_env:
        return {}
    text = plain_data.dumps({"vector": own, "sub_envs": by_env})
    return {KEY: torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())}


def load(env: EnvBase, state: Mapping[str, torch.Tensor]) -> None:
    """Give the wrappers that ``env`` has their saved statistics. Sub-envs take them in order, and start over."""
    if KEY not in state:
        return
    saved = plain_data.loads(to_array(state[KEY]).tobytes().decode())
    if saved["sub_envs"] and (present := _read_sub_envs(env, "loaded")):
        writes = [partial(write_statistics, each) for each, _ in zip(itertools.cycle(saved["sub_envs"]), present)]
        sub_envs.find_sub_envs(env).run_tasks([partial(run_on_layers, write) for write in writes])
    write_statistics(saved["vector"], _list_vector_wrappers(env))


def _read_sub_envs(env: EnvBase, verb: str) -> list[SavedState]:
    """Return each sub-env's statistics if any has some. If they are out of reach, warn and return nothing."""
    reached, base = sub_envs.find_sub_envs(env), list_layers(env)[-1]
    if isinstance(reached, SubEnvs):
        if not reached.keeps_statistics():
            return []
        with contextlib.suppress(DeviceKitError):
            if sub_envs.WORKER_POOL not in vars(env) and (found := reached.read_layers(read_statistics)):
                return found
    # No task can run in a ParallelEnv that the user built, but it prints its envs' Gymnasium wrappers.
    elif not isinstance(base, ParallelEnv) or not re.search(r"<Normalize(Observation|Reward)<", repr(base)):
        return []
    warnings.warn(
        f"The statistics of a Gymnasium wrapper, such as NormalizeObservation or NormalizeReward, are not {verb} with "
        "the env's state, since it runs in a collector's worker, an AsyncVectorEnv, a ParallelEnv that was built "
        "already or a process that has ended. Use normalize_obs=True, or torchrl_devicekit's NormalizeReward, in its "
        "place.",
        stacklevel=4,
    )
    return []


def _list_vector_wrappers(env: EnvBase) -> Sequence[object]:
    base = list_layers(env)[-1]
    return (base.runner.batch.wrappers or ()) if isinstance(base, HostEnv) else ()
