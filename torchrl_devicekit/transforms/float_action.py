"""``FloatAction``: a float32 face for actions that a float policy cannot produce."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.core.dtypes import Array, Key, refuse_nan, to_action, to_array
from torchrl_devicekit.errors import ACTION_FIX, DeviceKitError
from torchrl_devicekit.specs import map_spec, retype
from torchrl_devicekit.specs.box import bounds, is_box
from torchrl_devicekit.transforms.chain import from_parent, leaf_specs, require_keys

Limits = dict[Key, tuple[Array, Array]]


class FloatAction(Transform):
    """Shows integer, bool and half-float Box actions as float32; the env gets the nearest legal value in its dtype.

    What is stored stays the policy's own float. A NaN is an error. ``in_keys_inv`` limits it to some action keys.

    >>> import gymnasium, numpy as np
    >>> from torchrl_devicekit import GymnasiumEnv
    >>> space = gymnasium.spaces.Box(-2, 2, (1,), np.int8)
    >>> env = gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), np.float32, space)
    >>> GymnasiumEnv(env).append_transform(FloatAction()).action_spec.dtype
    torch.float32
    """

    def __init__(self, in_keys_inv: Sequence[Key] | None = None) -> None:
        super().__init__(in_keys_inv=in_keys_inv, out_keys_inv=in_keys_inv)

    @property
    def limits(self) -> Limits:
        """The bounds of each action that it converts, in the env's dtype. Outside an env there are none."""
        return from_parent(self, self._find_limits) or {}

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        parent, limits = self.parent, self.limits
        for key in () if parent is None else parent.action_keys:
            action = tensordict.get(key, None)
            if action is not None and key in limits:
                legal = torch.from_numpy(legal_action(to_array(action), limits, key))
                tensordict.set(key, legal.to(action.device, parent.full_action_spec[key].dtype))
            elif isinstance(action, torch.Tensor) and action.is_cpu and action.is_floating_point():
                refuse_nan(to_array(action), key)  # Only where it is free: on a device it would be a wait.
        return tensordict

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """Make the converted actions float32, with bounds rounded inward."""
        keys = self._choose(leaf_specs(action_spec))
        return map_spec(
            action_spec, lambda key, leaf: retype(leaf, torch.float32, key, inward=True) if key in keys else leaf
        )

    def __repr__(self) -> str:
        return f"FloatAction({f'in_keys_inv={self.in_keys_inv}' if self.in_keys_inv else ''})"

    def _find_limits(self, parent: EnvBase) -> Limits:
        specs = leaf_specs(parent.full_action_spec)
        return {key: bounds(specs[key]) for key in self._choose(specs)}

    def _choose(self, specs: dict[Key, TensorSpec]) -> list[Key]:
        require_keys(self, "in_keys_inv", self.in_keys_inv, specs)
        for key in self.in_keys_inv:
            if not is_box(specs[key]):
                raise DeviceKitError(
                    f"FloatAction has {key!r} in in_keys_inv, which is a {type(specs[key]).__name__}; expected a "
                    "Bounded or Unbounded spec. Leave it out: a choice among categories has no nearest value.",
                    code="bad-key",
                    key=key,
                )
        return [key for key in self.in_keys_inv or specs if _needs_float(specs[key])]


def legal_action(action: Array, limits: Limits, key: Key) -> Array:
    """The env's action for the policy's."""
    low, high = limits[key]
    if action.size == low.size:
        action = action.reshape(low.shape) if action.squeeze().shape == low.squeeze().shape else action
    # Clamping would broadcast a wrong shape into a right one.
    if action.shape[max(action.ndim - low.ndim, 0) :] != low.shape:
        raise DeviceKitError(
            f"{key!r} has shape {action.shape}, expected shape {low.shape}. {ACTION_FIX}", code="bad-action", key=key
        )
    return to_action(action, low, high, key)


def _needs_float(spec: TensorSpec) -> bool:
    return is_box(spec) and spec.dtype not in (torch.float32, torch.float64) and not spec.dtype.is_complex
