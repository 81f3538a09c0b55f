"""``HostEnv``: the TorchRL env over a batch of any library's envs, and the spec of each of its codecs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase, is_non_tensor
from torchrl.data import Binary, Categorical, Composite, NonTensor, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, is_host
from torchrl_devicekit.core.dtypes import to_array, to_env_flags, to_numpy_dtype, to_torch_dtype
from torchrl_devicekit.core.flat import Entries, Groups, nest
from torchrl_devicekit.core.frame_counter import count_frames
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.layers import advance_step_version
from torchrl_devicekit.core.seeds import Seed, parse_seed
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import is_new_attribute, refuse_assignment
from torchrl_devicekit.libs.common.codecs import Codec, DiscreteCodec, FlagCodec, GroupCodec, TextCodec
from torchrl_devicekit.libs.common.protocol import EnvBatch
from torchrl_devicekit.libs.common.runner import BatchRunner
from torchrl_devicekit.libs.common.schema import FLAGS
from torchrl_devicekit.libs.common.serial import SerialBatch
from torchrl_devicekit.specs import retype
from torchrl_devicekit.specs.box import is_box, make_box_spec, read_bounds
from torchrl_devicekit.specs.spaces import make_leaf_spec


class HostEnv(EnvBase):
    """A TorchRL env on the host, in the envs' own floats. Its specs come from the batch's schema.

    Args:
        batch: The envs, as :func:`open_batch` returns them.
        batched: Whether the env has a batch dimension. Without one, ``batch`` holds a single env.
        reward_dtype: The dtype of the rewards.
    """

    def __init__(self, batch: EnvBatch, batched: bool, reward_dtype: torch.dtype = torch.float64) -> None:
        schema = batch.schema
        runner = BatchRunner(batch, batched, to_numpy_dtype(reward_dtype))
        with host_default():
            super().__init__(device=HOST, batch_size=runner.batch_size)
            #: The observation keys that come from ``info``.
            self.info_keys = list(schema.info_keys)
            #: The key of each action that has a mask, and the key of that mask. Random actions obey it.
            self.action_masks = dict(schema.action_masks)
            self.runner = runner
            self._node_sizes: Groups = {
                path[:depth]: torch.Size([*self.batch_size, len(schema.groups[path[0]])])
                for path in (as_path(codec.key) for codec in schema.outputs)
                for depth in range(1, len(path) if path[0] in schema.groups else 0)
            }
            self.observation_spec = self._make_specs(schema.observations)
            self.full_action_spec = self._make_specs(schema.actions)
            rewards = [Codec(codec.key, codec.shape or (1,), runner.reward_dtype) for codec in schema.rewards]
            self.full_reward_spec = self._make_specs(rewards)
            self.full_done_spec = self._make_specs([*(FlagCodec(name, (1,)) for name in FLAGS), *schema.agent_flags])
        self.is_closed: bool = False

    def get_library_envs(self) -> Any:
        """Return the library's own env; for a batch, the list of them, or ``None`` if they are in other processes."""
        if not isinstance(batch := self.runner.batch, SerialBatch):
            return None
        return [each.env for each in batch.envs] if self.batch_size else batch.envs[0].env

    def render(self) -> Any:
        """Return what the env draws in its ``render_mode``; for a batch, a tuple with each env's."""
        return self.call("render") if self.batch_size else self.get_library_envs().render()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, through its wrappers, as in ``gymnasium.vector``.

        Args:
            name: The method. If the attribute is no method, its value is returned.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            A tuple with each env's result, also for a single env.
        """
        return self.runner.batch.sub_envs.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return a tuple with each env's value of an attribute.

        Args:
            name: The attribute. As in Gymnasium, a method is called.
        """
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute in every env, on the wrapper or env that has it.

        Args:
            name: The attribute.
            values: A list or tuple with a value for each env. Anything else goes to all.
        """
        self.runner.batch.sub_envs.set_attr(name, values)

    def set_seed(self, seed: Seed = None, static_seed: bool = False) -> int | None:
        """Seed the next reset, and return the seed that TorchRL would use next.

        Args:
            seed: Env ``i`` of a batch gets ``seed + i``, as in Gymnasium. A list has a seed for each env.
            static_seed: Whether all envs get ``seed`` itself.
        """
        parsed = parse_seed(seed, self.batch_size.numel())
        following = super().set_seed(parsed[-1] if isinstance(parsed, list) else parsed, static_seed)
        self.runner.seed(parsed, same=static_seed)
        return following

    def to(self, device: DeviceLike) -> HostEnv:
        """Return the env itself, which cannot leave the host.

        Args:
            device: The CPU. Any other device is an error.
        """
        if not is_host(torch.device(device)):
            raise DeviceKitError(
                f"{type(self).__name__} runs on the host and cannot move to {device}. "
                f"Use make_env(env, device={str(device)!r}), which casts its data and whose .to() is safe."
            )
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the envs and end any child processes.

        Args:
            raise_if_closed: TorchRL's argument, which is ignored: closing again does nothing.
        """
        if not self.is_closed:
            self.is_closed = True
            self.runner.batch.close()

    def __setattr__(self, name: str, value: Any) -> None:
        if "runner" in vars(self) and is_new_attribute(self, name):
            refuse_assignment(self.runner.batch.sub_envs, name)
        super().__setattr__(name, value)

    def __del__(self) -> None:
        """Leave the env open: it may be the caller's own. Children end by themselves when they are collected."""

    def _set_seed(self, seed: Seed) -> None:
        self.runner.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if kwargs.keys() - {"seed", "options"}:
            raise DeviceKitError(f"reset got the arguments {sorted(kwargs)}, expected 'seed' or 'options'.")
        if kwargs.get("seed") is not None:
            self._set_seed(kwargs["seed"])
        advance_step_version(self)
        with host_default():
            return self._wrap(self.runner.reset(self._get_mask(tensordict, "_reset"), kwargs.get("options")))

    @count_frames
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = {key: _as_array(require_input(tensordict, key)) for key in self.action_keys}
        advance_step_version(self)
        with host_default():
            return self._wrap(self.runner.step(actions, self._get_mask(tensordict, "_step")))

    def _get_mask(self, tensordict: TensorDictBase | None, key: str) -> Array | None:
        mask = None if tensordict is None else tensordict.get(key, None)
        return None if mask is None else to_env_flags(mask, self.batch_size.numel())

    def _wrap(self, arrays: Arrays) -> TensorDictBase:
        return nest({key: _as_entry(array) for key, array in arrays.items()}, self.batch_size, HOST, self._node_sizes)

    def _make_specs(self, codecs: Iterable[Codec]) -> Composite:
        groups = self.runner.schema.groups
        specs = Composite({name: Composite(shape=(len(groups[name]),), device=HOST) for name in groups}, device=HOST)
        for codec in codecs:
            specs[codec.key] = _make_spec(codec)
        return specs.expand(*self.batch_size) if self.batch_size else specs


def require_input(tensordict: Entries, key: Key) -> Any:
    """Return the entry that a step needs, from a tensordict or a flat dict."""
    value = tensordict.get(key, None)
    if value is None:
        raise DeviceKitError(
            f"The env needs {key!r} to step, but got only {list(tensordict.keys())}. "
            "Start from what reset() returns, and make the policy write every key in env.action_keys.",
            code="bad-action",
            key=key,
        )
    return value


def _as_entry(array: Array) -> torch.Tensor | NonTensorData | NonTensorStack:
    """Return what a tensordict holds for an array of numbers or of text."""
    if array.dtype != object:
        return torch.from_numpy(array)
    if not array.ndim:
        return NonTensorData(array.item(), batch_size=(), device=HOST)
    return NonTensorStack(*(_as_entry(array[index, ...]) for index in range(len(array))))


def _as_array(value: torch.Tensor | NonTensorStack) -> Array:
    return np.array(value.tolist(), dtype=object) if is_non_tensor(value) else to_array(value)


def _make_spec(codec: Codec) -> TensorSpec:
    """Return a new host spec for one env's values of ``codec``. Codecs hold none, so that they need no torch."""
    shape, dtype = torch.Size(codec.shape), to_torch_dtype(codec.dtype)
    if isinstance(codec, GroupCodec):
        first, *others = specs = [_make_spec(agent) for agent in codec.agents]
        if is_box(first) and any(spec != first for spec in others):
            low, high = (np.stack(side) for side in zip(*map(read_bounds, specs), strict=True))
            return make_box_spec(low, high, shape, first.dtype)
        return first.expand(shape).clone()
    if codec.space is not None:
        spec = make_leaf_spec(codec.space, not (isinstance(codec, DiscreteCodec) and codec.one_hot), codec.key)
        return spec if dtype is None or spec.dtype == dtype else retype(spec, dtype, codec.key, inward=False)
    if isinstance(codec, TextCodec):
        return NonTensor(shape=(), device=HOST, example_data=codec.example)
    if isinstance(codec, FlagCodec):
        return Categorical(2, shape=shape, device=HOST, dtype=torch.bool)
    return Binary(shape=shape, device=HOST, dtype=dtype) if dtype == torch.bool else Unbounded(shape, HOST, dtype)
