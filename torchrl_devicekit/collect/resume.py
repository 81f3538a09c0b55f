"""The ``"episodes"`` entry of a resumable collector's state: all that its next batch depends on, weights aside."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_right
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import episode_state, replay
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum, require_version

#: Of the whole entry, the parts that ``env.replay``, ``env.episode_state`` and the workers write included.
FORMAT_VERSION = 1
KEY = "episodes"
_FIX = f"To load the rest and start new episodes, delete the state's {KEY!r} entry."


def require_supported(env: EnvBase, options: Mapping[str, Any]) -> None:
    """Raise for an env or an option with which ``resumable=True`` could not keep its word."""
    if wrapped.find_device_env(env) is None:
        raise DeviceKitError(f"resumable=True needs an env from make_env, not a {type(env).__name__}. Pass it through.")
    if options.get("trajs_per_batch") is not None or options.get("replay_write_mode") == "trajectory":
        raise DeviceKitError(
            "resumable=True does not save the unfinished trajectories that trajs_per_batch and "
            "replay_write_mode='trajectory' hold back. Collect by frames, or leave resumable out."
        )


def seal(entries: dict[str, Any]) -> dict[str, Any]:
    """Add the format version, and a checksum that finds any damage before a load has changed anything."""
    return {"format_version": FORMAT_VERSION, **entries, "checksum": compute_checksum(entries)}


def require_whole(episodes: object) -> None:
    """Raise unless ``episodes`` is as :func:`seal` returned it."""
    if isinstance(episodes, Mapping) and "format_version" in episodes:
        require_version(episodes["format_version"], FORMAT_VERSION, f"The state's {KEY!r} entry")
        entries = {key: value for key, value in episodes.items() if key not in ("format_version", "checksum")}
        if type(episodes.get("checksum")) is int and episodes["checksum"] == compute_checksum(entries):
            return
    raise DeviceKitError(f"The state's {KEY!r} entry is damaged; expected it as state_dict() gave it. {_FIX}")


@contextlib.contextmanager
def naming_the_fix() -> Iterator[None]:
    """Add to the error of a check that saved episodes do not fit."""
    try:
        yield
    except DeviceKitError as error:
        raise DeviceKitError(f"{error} {_FIX}") from error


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


def reset_some(env: TransformedEnv, data: TensorDictBase, marked: Array) -> TensorDictBase:
    """Return ``data`` with new episodes in the ``marked`` envs."""
    data, mask = move_tensordict(data, env.device).clone(), torch.from_numpy(marked).to(env.device)
    for reset_key, done_keys in zip(env.reset_keys, env.done_keys_groups, strict=True):
        data.set(reset_key, expand_right(mask, env.full_done_spec[done_keys[0]].shape).clone())
    with torch.no_grad():
        return env.reset(data).exclude(*env.reset_keys)


def warn_of_new_episodes(reasons: Sequence[str | None]) -> None:
    """Say which envs did not come back to their saved episodes, and why."""
    for reason in dict.fromkeys(filter(None, reasons)):
        indices = [index for index, other in enumerate(reasons) if other == reason]
        which = "The env" if len(reasons) == 1 else f"Each env of {indices}"
        warnings.warn(f"{which} starts a new episode, since {reason}.", stacklevel=2)
