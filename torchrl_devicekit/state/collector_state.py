"""The entries of a collector's state: checks of the stock ones, and the format of our two."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, ParallelEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.parallel import ParallelBatch
from torchrl_devicekit.state import episode_state, replay
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum, copy_state, require_version

#: Of both our entries, the parts that ``replay``, ``episode_state`` and the workers write included.
FORMAT_VERSION = 1
#: All that a resumable collector's next batch depends on, weights aside.
EPISODES_KEY = "episodes"
#: The batch that a ``post_collect_hook`` was given as it saved the state, if that has yet to reach a replay buffer.
BATCH_KEY = "pending_batch"
#: The dicts of counts that TorchRL saves, each with the keys that it must have.
_COUNTERS = {"collector_progress": (), "traj_pool": ("traj_id",)}


class EnvState:
    """Reads the ``"env_state_dict"`` entry at any moment.

    Child processes cannot be asked in the middle of a step, or once they have ended. So where they hold a part of an
    env's state, :meth:`refresh` keeps a copy. ``is_stepped`` is false for the learner's env beside workers.
    """

    def __init__(self, env: EnvBase, is_stepped: bool) -> None:
        base = list_layers(env)[-1]
        batch = base.runner.batch if isinstance(base, HostEnv) else None
        asks_children = isinstance(base, ParallelEnv) or (isinstance(batch, ParallelBatch) and batch.keeps_statistics())
        self._env, self._keeps_copy = env, asks_children and is_stepped
        self.refresh()

    def refresh(self) -> None:
        """Call this after each batch, and after a load."""
        self._copy = self._env.state_dict() if self._keeps_copy else None

    def read(self, is_in_batch: bool) -> Mapping[str, Any]:
        """Return the present state, or else that of the last refresh."""
        if self._copy is None:
            return self._env.state_dict() if isinstance(self._env, (TransformedEnv, BatchedEnvBase)) else {}
        if is_in_batch or self._env.is_closed:
            return self._copy
        # In a signal handler the children may be answering another call, and then their part is left out.
        return {**self._copy, **self._env.state_dict()}


def require_stock_entries(state: object, has_policy: bool, strict: bool) -> None:
    """Raise unless ``state`` has the stock entries. The stock class finds a bad one after it has loaded others."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__}, expected what collector.state_dict() gave.")
    is_sound = {"frames": _is_count(state.get("frames")), "iter": isinstance(state.get("iter"), Integral)}
    if strict:
        is_sound["env_state_dict"] = isinstance(state.get("env_state_dict"), Mapping)
        is_sound["policy_state_dict"] = isinstance(state.get("policy_state_dict"), Mapping) or not has_policy
    for key, needed in _COUNTERS.items():
        if (counts := state.get(key)) is not None:
            is_sound[key] = isinstance(counts, Mapping) and all(_is_count(counts.get(n)) for n in (*counts, *needed))
    for key in is_sound:
        if not is_sound[key]:
            raise DeviceKitError(
                f"The state's {key!r} is {state.get(key)!r:.60}, expected what collector.state_dict() gave."
            )


def _is_count(value: object) -> bool:
    """TorchRL keeps some counts in tensors."""
    number = value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value
    return isinstance(number, Integral) and int(number) >= 0


def seal(entries: dict[str, Any]) -> dict[str, Any]:
    """Add the format version, and a checksum that finds any damage before a load has changed anything."""
    return {"format_version": FORMAT_VERSION, **entries, "checksum": compute_checksum(entries)}


def require_whole(key: str, sealed: object) -> None:
    """Raise unless the state's entry ``key`` is as :func:`seal` returned it."""
    if isinstance(sealed, Mapping) and "format_version" in sealed:
        require_version(sealed["format_version"], FORMAT_VERSION, f"The state's {key!r} entry")
        entries = {name: value for name, value in sealed.items() if name not in ("format_version", "checksum")}
        if type(sealed.get("checksum")) is int and sealed["checksum"] == compute_checksum(entries):
            return
    raise DeviceKitError(
        f"The state's {key!r} entry is damaged; expected it as state_dict() gave it. To load the rest, delete the "
        f"state's {key!r} entry."
    )


def save_batch(batch: TensorDictBase, device: torch.device) -> dict[str, Any]:
    """Return the entry for a batch that is on its way to the replay buffer."""
    return seal({"batch": TensorEncoder(device).encode(batch), "names": list(batch.names)})


def load_batch(saved: Mapping[str, Any], device: torch.device) -> TensorDictBase:
    """Return the batch that :func:`save_batch` was given, on ``device``."""
    require_whole(BATCH_KEY, saved)
    return TensorEncoder(device).decode(saved["batch"]).refine_names(*saved["names"])


def save_envs(env: TransformedEnv, data: TensorDictBase | None) -> dict[str, Any]:
    """Return the base envs' running episodes, the transforms' memory, and ``data``, the inputs of the next step."""
    return {
        "observations": replay.describe_shapes(env.full_observation_spec),
        "base_envs": replay.save_episodes(env),
        "transforms": episode_state.save_episode_state(env),
        "data": TensorEncoder().encode(None if data is None else move_tensordict(data, HOST)),
    }


def check_envs(env: TransformedEnv, saved: Mapping[str, Any]) -> None:
    """Raise unless an env like this one saved the episodes. Nothing is changed."""
    replay.check_episodes(env, saved["base_envs"])
    if saved["observations"] != (expected := replay.describe_shapes(env.full_observation_spec)):
        raise DeviceKitError(f"The episodes were saved with {saved['observations']}, but this env has {expected}.")
    episode_state.check_episode_state(env, saved["transforms"])


def load_envs(env: TransformedEnv, saved: Mapping[str, Any]) -> tuple[TensorDictBase | None, list[str | None]]:
    """Resume the episodes. Return the next step's inputs and, for each env, why it must be reset, or ``None``."""
    reasons = replay.replay_episodes(env, saved["base_envs"])
    episode_state.load_episode_state(env, saved["transforms"])
    return TensorEncoder().decode(saved["data"]), reasons


def warn_of_new_episodes(reasons: Sequence[str | None]) -> None:
    """Say which envs did not come back to their saved episodes, and why."""
    for reason in dict.fromkeys(filter(None, reasons)):
        indices = [index for index, other in enumerate(reasons) if other == reason]
        which = "The env" if len(reasons) == 1 else f"Each env of {indices}"
        warnings.warn(f"{which} starts a new episode, since {reason}.", stacklevel=2)


def find_own_entries(replica: object, learner_policy: object) -> dict[str, Any]:
    """Return the entries of a worker's policy that are not the learner's, such as a batch norm's statistics."""
    if not isinstance(replica, nn.Module) or not isinstance(learner_policy, nn.Module):
        return {}
    own, shared = (copy_state(policy.state_dict(), HOST, plain=True) for policy in (replica, learner_policy))
    return {key: value for key, value in own.items() if compute_checksum(value) != compute_checksum(shared.get(key))}


def load_own_entries(replica: object, entries: dict[str, Any]) -> None:
    """Give a new replica what :func:`find_own_entries` returned."""
    if entries and isinstance(replica, nn.Module):
        state = replica.state_dict()  # Whole, since some modules cannot load a part of theirs.
        state.update(copy_state(entries, HOST))
        replica.load_state_dict(state)
