"""``GymnasiumEnv``: the TorchRL face of a Gymnasium env."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded

from torchrl_devicekit.core.arguments import require_flag
from torchrl_devicekit.core.devices import HOST, host_default
from torchrl_devicekit.core.dtypes import Arrays, Key, numpy_dtype
from torchrl_devicekit.core.flat import as_path, nest
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common import info
from torchrl_devicekit.libs.common.host_env import HostEnv, as_entry
from torchrl_devicekit.libs.gymnasium.arrays import FLAGS, ArrayEnv
from torchrl_devicekit.libs.gymnasium.masks import action_masks
from torchrl_devicekit.libs.gymnasium.open import open_source
from torchrl_devicekit.libs.gymnasium.sources import Serial
from torchrl_devicekit.libs.gymnasium.vector import Vector


class GymnasiumEnv(HostEnv):
    """A TorchRL env on the host, in the env's own floats, over a Gymnasium id, Env, VectorEnv or env function.

    The arguments are :func:`make_env`'s; ``reward_dtype`` may be float64 to keep rewards at full precision.
    Attributes that it lacks, such as ``action_space``, are the Gymnasium env's.

    >>> GymnasiumEnv("CartPole-v1", num_envs=2, seed=0).rollout(3).shape
    torch.Size([2, 3])
    """

    arrays: ArrayEnv

    def __init__(
        self,
        env_or_id: Any,
        *,
        num_envs: int | None = None,
        parallel: bool | int = False,
        info_keys: info.InfoKeys = (),
        seed: int | None = None,
        frame_skip: int = 1,
        categorical_action_encoding: bool = False,
        reward_dtype: torch.dtype = torch.float32,
        from_pixels: bool | None = None,
        pixels_only: bool | None = None,
        **make_kwargs: Any,
    ) -> None:
        if "device" in make_kwargs:
            self.to(make_kwargs.pop("device") or HOST)
        if reward_dtype not in (torch.float32, torch.float64):
            raise DeviceKitError(f"reward_dtype is {reward_dtype}, expected torch.float32 or torch.float64.")
        require_flag("categorical_action_encoding", categorical_action_encoding)
        keys = info.normalise(info_keys)
        names = [as_path(key)[0] for key in keys]
        pixels = {"from_pixels": from_pixels, "pixels_only": pixels_only}
        pixels = {name: value for name, value in pixels.items() if value is not None}
        with host_default():
            source = open_source(env_or_id, num_envs, parallel, frame_skip, names, make_kwargs, pixels)
            try:
                batched = num_envs is not None or isinstance(source, Vector)
                arrays = ArrayEnv(source, batched, categorical_action_encoding, keys, numpy_dtype(reward_dtype))
            except BaseException:
                if parallel:
                    source.close()
                raise
            super().__init__(device=HOST, batch_size=arrays.batch)
            self.arrays = arrays
            #: The observation keys that come from ``info``.
            self.info_keys = [entry.leaf.key for entry in arrays.infos]
            self.action_masks = action_masks(arrays.actions.leaves, arrays.observations.leaves)
            self.observation_spec = self._batched((leaf.key, leaf.spec) for leaf in arrays.outputs)
            self.full_action_spec = self._batched((leaf.key, leaf.spec) for leaf in arrays.actions.leaves)
            reward = Unbounded(torch.Size(source.reward_shape or (1,)), device=HOST, dtype=reward_dtype)
            self.full_reward_spec = self._batched([("reward", reward)])
            flag = Categorical(2, shape=(1,), device=HOST, dtype=torch.bool)
            self.full_done_spec = self._batched((name, flag) for name in FLAGS)
        self.is_closed = False
        self._set_seed(seed)

    @property
    def gym_env(self) -> Any:
        """The Gymnasium Env or VectorEnv underneath; with ``num_envs``, the list of envs (``None`` if parallel)."""
        source = self.arrays.source
        if isinstance(source, Serial):
            return source.envs if self.arrays.batch else source.envs[0]
        return source.env if isinstance(source, Vector) else None

    def render(self) -> Any:
        """What the env draws in its ``render_mode``; a tuple of those for a batch."""
        frames = self.arrays.source.render()
        return frames if self.arrays.batch else frames[0]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of its method ``name``, or its value of any other attribute, as in ``gymnasium.vector``.

        >>> GymnasiumEnv("CartPole-v1", num_envs=2).call("gravity")
        (9.8, 9.8)
        """
        return self.arrays.source.members.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's value of ``name``, in a tuple also for one env."""
        return self.arrays.source.members.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set ``name`` in every env. A list or tuple has a value for each; anything else goes to all."""
        self.arrays.source.members.set_attr(name, values)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "arrays" not in self.__dict__ or hasattr(type(self), name):
                raise
        env = self.gym_env
        if isinstance(env, list) and name in ("render_mode", "metadata", "spec"):
            return getattr(env[0], name)
        if env is None or isinstance(env, list):
            if name not in ("observation_space", "action_space"):
                raise AttributeError(f"A batch of envs has no attribute {name!r}; its gym_env lists them.")
            return getattr(self.arrays.source, name)
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)

    def __repr__(self) -> str:
        env = self.gym_env
        env = env[0] if isinstance(env, list) else env
        name = "in workers" if env is None else getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        return f"GymnasiumEnv({name}, batch_size={list(self.batch_size)})"

    def _wrap(self, arrays: Arrays) -> TensorDictBase:
        return nest({key: as_entry(array) for key, array in arrays.items()}, self.batch_size, HOST)

    def _close(self) -> None:
        self.arrays.source.close()

    def _batched(self, specs: Iterable[tuple[Key, TensorSpec]]) -> Composite:
        composite = Composite({key: spec.clone() for key, spec in specs}, device=HOST)
        return composite.expand(*self.batch_size) if self.batch_size else composite
