"""What the entries of an observation spec are: measurements, masks, info, or padding."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.keys import Key, KeyPath, as_key, as_path
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.mask_keys import is_action_mask
from torchrl_devicekit.core.spaces import CONTAINERS, MASK, VALUES, PaddedSequence, get_root_path, walk_space
from torchrl_devicekit.specs.box import is_box
from torchrl_devicekit.transforms.chain import flatten_specs

T = TypeVar("T")

_ANSWERS_OF_WORKERS: WeakKeyDictionary[ParallelEnv, dict[object, object]] = WeakKeyDictionary()


def list_observation_keys(env: EnvBase) -> list[Key]:
    """The keys that hold what ``env`` observes, as numbers."""
    keys = [key for key in _list_numeric_keys(env) if not is_action_mask(key)]
    if keys != ["observation"]:
        info = list_info_keys(env)
        keys = [key for key in keys if key not in info and not _is_agent_info(env.full_observation_spec, key)]
    return _drop_images(env, keys)


def list_info_keys(env: EnvBase) -> list[Key]:
    """The keys that ``env`` fills from ``info``."""
    return sorted(_ask_base_env(env, _find_info_keys), key=str)


def list_first_release_keys(env: EnvBase) -> list[Key]:
    """The keys in a state that release 0.1 saved, which took masks and a stock env's info for observations."""
    info = vars(env.base_env).get("info_keys", ())
    return _drop_images(env, [key for key in _list_numeric_keys(env) if key not in info])


def find_presence_key(tree: Composite | TensorDictBase, key: Key) -> Key | None:
    """The bool ``"mask"`` that says which agents of the group around ``key`` are present, if there is one."""
    path = as_path(key)
    for depth in range(len(path) - 1, 0, -1):
        group, mask = tree.get(path[:depth], None), tree.get((*path[:depth], "mask"), None)
        if mask is not None and mask.dtype == torch.bool and mask.shape == group.shape != tree.shape:
            return (*path[:depth], "mask")
    return None


def find_padding_masks(env: EnvBase) -> dict[Key, Key]:
    """Return each entry that ``PadSequences`` has padded, with the key of the innermost mask over it."""
    specs = flatten_specs(env.full_observation_spec)
    masks: dict[Key, Key] = {}
    if any(VALUES in as_path(key) for key in specs):  # Asking may mean building an env.
        for path in _ask_base_env(env, _find_padded_sequences):
            mask_key = as_key((*path, MASK))
            under = [key for key in specs if as_path(key)[: len(path) + 1] == (*path, VALUES)]
            if (mask := specs.get(mask_key)) is not None:  # A transform may have removed or reshaped them.
                masks.update({key: mask_key for key in under if specs[key].shape[: mask.ndim] == mask.shape})
    return masks


def _list_numeric_keys(env: EnvBase) -> list[Key]:
    state, own = flatten_specs(env.full_state_spec), flatten_specs(env.base_env.full_observation_spec)
    return [
        key
        for key, spec in flatten_specs(env.full_observation_spec).items()
        # Integers that a transform added are counters.
        if key not in state
        and is_box(spec)
        and (spec.dtype.is_floating_point or (key in own and spec.dtype != torch.bool))
    ]


def _drop_images(env: EnvBase, keys: Collection[Key]) -> list[Key]:
    """Byte images stay bytes, unless there is nothing else."""
    specs = env.full_observation_spec
    return [key for key in keys if specs[key].dtype != torch.uint8 or specs[key].ndim - env.ndim < 3] or list(keys)


def _is_agent_info(specs: Composite, key: Key) -> bool:
    path = as_path(key)
    return "info" in path[1:] and specs[path[: path.index("info", 1)]].shape != specs.shape


def _ask_base_env(env: EnvBase, question: Callable[[EnvBase], T]) -> T:
    """Return ``question`` of the base env, or of the first sub-env's if that is a stock batch."""
    env = list_layers(env)[-1]
    if isinstance(env, SerialEnv):
        return _ask_base_env(gymnasium_compat.get_sub_envs(env)[0], question)
    if not isinstance(env, ParallelEnv):
        return question(env)
    # A worker that is asked for an attribute that it lacks dies. So build one env here, as ParallelEnv does too.
    answers = _ANSWERS_OF_WORKERS.setdefault(env, {})
    if question not in answers:
        make = env.create_env_fn[0]
        sub_env = make if isinstance(make, EnvBase) else make(**env.create_env_kwargs[0])
        answers[question] = _ask_base_env(sub_env, question)
    return cast(T, answers[question])


def _find_info_keys(env: EnvBase) -> set[Key]:
    """The keys that a base env fills from ``info``."""
    keys, readers = (getattr(env, name, ()) for name in ("info_keys", "info_dict_reader"))
    specs = [getattr(reader, "info_spec", None) for reader in readers]  # A reader may be a plain function.
    return {*keys, *flatten_specs(*(Composite(spec) if isinstance(spec, dict) else spec for spec in specs))}


def _find_padded_sequences(env: EnvBase) -> list[KeyPath]:
    """The paths of the sequences that ``PadSequences`` has padded in a base env's observations, outer ones first."""
    space = getattr(env, "single_observation_space", None)
    space = getattr(env, "observation_space", None) if space is None else space
    if not isinstance(space, CONTAINERS):
        return []
    parts = walk_space(space, path=get_root_path(space, "observation"))
    return [path for path, part, _ in parts if isinstance(part, PaddedSequence)]
