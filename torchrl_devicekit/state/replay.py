"""Saves an env's running episodes, and resumes them by playing their actions again. No env is pickled.

Each function takes a TorchRL env and goes to its base env, so a replay passes through no transform.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from torchrl.data import Composite
from torchrl.envs import EnvBase, GymEnv, GymWrapper

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.layers import advance_step_version, list_layers
from torchrl_devicekit.core.seeds import mix_seeds
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.logged import add_log
from torchrl_devicekit.libs.common.protocol import CannotReplay
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.state.simulators.episode_log import EpisodeLog, LogTask
from torchrl_devicekit.state.simulators.lasting_state import LastingState
from torchrl_devicekit.state.values import plain_data
from torchrl_devicekit.transforms.chain import flatten_specs


def record_episodes(env: EnvBase) -> None:
    """From the next reset on, keep what a replay of each sub-env's running episode needs."""
    if not sub_envs.map_sub_envs(env, record_episodes):
        with contextlib.suppress(CannotReplay):
            _run_on_logs(base := list_layers(env)[-1], [bool] * base.batch_size.numel())  # Any task starts the logs.


def save_episodes(env: EnvBase) -> dict[str, str]:
    """Return the running episodes, in strings. Where one cannot be replayed, the state says why."""
    return {"env": _describe(env), "episodes": plain_data.dumps(_save(env))}


def check_episodes(env: EnvBase, state: Mapping[str, Any]) -> None:
    """Raise unless ``state`` was saved from an env like ``env``. Nothing is changed."""
    if state["env"] != (description := _describe(env)):
        raise DeviceKitError(
            f"The episodes were saved from {state['env']}, but this is {description}. "
            "Build the env with the arguments of the one that saved them."
        )


def replay_episodes(env: EnvBase, state: Mapping[str, Any]) -> list[str | None]:
    """Bring each sub-env back to where :func:`save_episodes` found it, and record from there on.

    The state must have passed :func:`check_episodes`. An env that uses a global generator draws from it here too.

    Returns:
        For each sub-env ``None``, or the reason why it did not come back. The caller must then reset that one.
    """
    return _replay(env, plain_data.loads(state["episodes"]))


def vary_seed(env: EnvBase, salt: int) -> None:
    """Seed the next reset anew, so that the episodes that follow are not those that the env starts with.

    The new seed depends only on ``salt`` and the env's seed. Without one, the env's generators stand in for it.
    """
    layers = list_layers(env)
    base = layers[-1]
    seeds = [vars(layer).get("last_seed") for layer in layers[:-1]]
    source = next((seed for seed in seeds if seed is not None), None)
    if source is None and isinstance(base, HostEnv):
        source = base.runner.last_seeds or None
    if source is None:
        observed = base.runner.latest if isinstance(base, HostEnv) else None
        source = sub_envs.read_layers(base, lambda layers: LastingState(layers).read()) or observed
    entropy = zlib.crc32(plain_data.dumps([source, int(salt)]).encode())
    sub_envs.set_seed(base, mix_seeds(entropy))


def describe_shapes(*specs: Composite) -> str:
    """Return the keys and shapes of some specs as text. Saved states hold this text, so it must not change."""
    return ", ".join(sorted(f"{key!r} of shape {tuple(spec.shape)}" for key, spec in flatten_specs(*specs).items()))


def _save(env: EnvBase) -> object:
    base = list_layers(env)[-1]
    if parts := sub_envs.map_sub_envs(base, _save):
        return parts
    try:
        logs = _run_on_logs(base, [EpisodeLog.save] * base.batch_size.numel())
        return {"logs": logs, "runner": base.runner.save() if isinstance(base, HostEnv) else None}
    except CannotReplay as error:
        return {"reason": str(error)}


def _replay(env: EnvBase, saved: Any) -> list[str | None]:
    base = list_layers(env)[-1]
    advance_step_version(base)
    if by_sub_env := sub_envs.map_sub_envs(base, _replay, saved):
        return [reason for reasons in by_sub_env for reason in reasons]
    try:
        if "reason" in saved:
            raise CannotReplay(saved["reason"])
        tasks = [partial(EpisodeLog.replay, text=text) for text in saved["logs"]]
        with base.runner.restoring(saved["runner"]) if isinstance(base, HostEnv) else contextlib.nullcontext():
            return _run_on_logs(base, tasks)
    except CannotReplay as error:
        record_episodes(base)
        return [str(error)] * base.batch_size.numel()


def _run_on_logs(base: EnvBase, tasks: Sequence[LogTask]) -> list[Any]:
    """Run a task on each sub-env's log. The first call starts the logs."""
    if isinstance(base, HostEnv):
        return base.runner.batch.run_on_logs(tasks)
    inner = gymnasium_compat.get_wrapped_env(base) if type(base) in (GymEnv, GymWrapper) else None
    if base.batch_size or not isinstance(inner, gymnasium.Env):
        raise CannotReplay(f"a {type(base).__name__} cannot be replayed; a Gymnasium, PettingZoo or dm_env env can")
    gymnasium_compat.set_wrapped_env(base, logged := add_log(inner))
    return [task(logged.log) for task in tasks]


def _describe(env: EnvBase) -> str:
    """Say what an env must have in common with this one, for its episodes to fit."""
    base = list_layers(env)[-1]
    if parts := sub_envs.map_sub_envs(base, _describe):
        return f"a TorchRL batch of {len(parts)}: {'; '.join(dict.fromkeys(parts))}"
    names = dict.fromkeys(sub_envs.read_layers(base, lambda layers: type(layers[-1]).__name__)) or [type(base).__name__]
    shapes = describe_shapes(base.full_observation_spec, base.full_action_spec)
    return f"{' and '.join(names)} with {shapes}"
