"""The ``"episodes"`` entry of a resumable collector's state: all that its next batch depends on, weights aside."""

from __future__ import annotations

import contextlib
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_right
from torch import nn
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core import plain_data
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.layers import get_step_version, list_layers
from torchrl_devicekit.core.saved_state import copy_state, require_version
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.env import DeviceEnv, episode_state, replay, wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes.global_generators import preserve_global_generators
from torchrl_devicekit.transforms.chain import leaf_specs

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


def require_entries(state: object, has_policy: bool, strict: bool) -> None:
    """Raise unless ``state`` has the stock entries. The stock class finds one missing after it has loaded others."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__}, expected what collector.state_dict() gave.")
    kinds: dict[str, type] = {"frames": Integral, "iter": Integral}
    if strict:
        kinds |= dict.fromkeys(["env_state_dict", "policy_state_dict"][: 1 + has_policy], Mapping)
    for key, kind in kinds.items():
        if not isinstance(state.get(key), kind):
            raise DeviceKitError(
                f"The state's {key!r} is {state.get(key)!r:.60}, expected what collector.state_dict() gave."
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
        "observations": _describe_observations(env),
        "base_envs": replay.save_episodes(env),
        "transforms": episode_state.save_episode_state(env),
        "data": plain_data.encode(None if data is None else move_tensordict(data, HOST), HOST),
    }


def check_envs(env: TransformedEnv, saved: Mapping[str, Any]) -> None:
    """Raise unless an env like this one saved the episodes. Nothing is changed."""
    replay.check_episodes(env, saved["base_envs"])
    if saved["observations"] != (expected := _describe_observations(env)):
        raise DeviceKitError(f"The episodes were saved with {saved['observations']}, but this env has {expected}.")
    episode_state.check_episode_state(env, saved["transforms"])


def load_envs(env: TransformedEnv, saved: Mapping[str, Any]) -> tuple[TensorDictBase | None, list[str | None]]:
    """Resume the episodes. Return the next step's inputs and, for each env, why it must be reset, or ``None``."""
    reasons = replay.replay_episodes(env, saved["base_envs"])
    episode_state.load_episode_state(env, saved["transforms"])
    return plain_data.decode(saved["data"], HOST), reasons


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


@contextlib.contextmanager
def keep_generators(device: torch.device | None) -> Iterator[None]:
    """Undo what the block does to the global generators. TorchRL's ``set_seed`` seeds the device's too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserve_global_generators())
        if device is not None and not is_host(device):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextlib.contextmanager
def restore_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Give the modules their present state again if the block fails, since torch loads all the entries that fit."""
    states = [copy_state(module.state_dict(), HOST, plain=True) for module in modules]
    try:
        yield
    except Exception as error:
        for module, state in zip(modules, states, strict=True):
            module.load_state_dict(state, strict=False)
        if type(error) is not RuntimeError:
            raise
        raise _DoesNotFit(f"The saved state does not fit this collector: {error}") from error


class _DoesNotFit(DeviceKitError, RuntimeError):
    """Also what torch raises for it."""


class FirstReset:
    """The reset that a collector makes as it is built. State that is loaded after it must still apply to its data."""

    def __init__(self, env: EnvBase) -> None:
        self._core: DeviceEnv | None = wrapped.find_device_env(env)
        self._uses_seed = get_step_version(list_layers(env)[-1]) == 0
        self._checksum: int | None = None

    def note(self, env: EnvBase) -> None:
        """Call this after each reset that comes before the first batch."""
        self._uses_seed = self._uses_seed and self._checksum is None
        self._checksum = self._read_transforms(env)

    def is_outdated(self, env: EnvBase) -> bool:
        """Return whether the transforms' state has changed since :meth:`note`."""
        return self._checksum != self._read_transforms(env)

    def repeat(self, env: EnvBase) -> TensorDictBase:
        """Reset again, into the same episode if the env's seed had chosen it."""
        if self._uses_seed and self._core is not None and self._core.last_seed is not None:
            with keep_generators(env.device):
                self._core.set_seed(self._core.last_seed)
        with torch.no_grad():
            data = env.reset()
        self.note(env)
        return data

    @staticmethod
    def _read_transforms(env: EnvBase) -> int:
        """A buffer on the device shows a load in its version, which needs no download."""
        states = [nn.Module.state_dict(part, keep_vars=True) for side in wrapped.list_sides(env) for part in side]
        entries = [value for state in states for value in state.values()]
        is_away = [isinstance(value, torch.Tensor) and not value.is_cpu for value in entries]
        return compute_checksum(
            [torch_compat.version(value) if away else value for value, away in zip(entries, is_away, strict=True)]
        )


def compute_checksum(value: object, start: int = 0) -> int:
    """Return a checksum of tensors and plain values in nested containers, which is the same on every device."""
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
        content = value.detach().to(HOST).to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        return zlib.crc32(content.tobytes(), compute_checksum(f"{value.dtype}{tuple(value.shape)}", start))
    if isinstance(value, (Mapping, TensorDictBase)):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, (list, tuple)):
        return zlib.crc32(repr(value).encode(), start)
    for item in (len(value), *value):
        start = compute_checksum(item, start)
    return start


def _describe_observations(env: EnvBase) -> str:
    specs = leaf_specs(env.full_observation_spec)
    return ", ".join(sorted(f"{key!r} of shape {tuple(spec.shape)}" for key, spec in specs.items()))
