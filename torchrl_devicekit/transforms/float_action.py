"""``FloatAction``: lets a float policy act in a Box of integers, bools or half floats."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase

from torchrl_devicekit.core.arrays import Array, refuse_nan, to_action
from torchrl_devicekit.core.flat import Entries, as_array, list_nodes_with, set_entry
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.errors import ACTION_FIX, DeviceKitError
from torchrl_devicekit.specs import map_spec, retype
from torchrl_devicekit.specs.box import is_box, read_bounds
from torchrl_devicekit.transforms.chain import PlannedTransform, flatten_specs, require_keys

#: Each action key, with the env's bounds and spec for it, or with ``None`` if the action needs no conversion.
ActionPlan = dict[Key, tuple[Array, Array, TensorSpec] | None]


class FloatAction(PlannedTransform[ActionPlan]):
    """Shows integer, bool and half-float Box actions as float32. The env gets the nearest legal value in its dtype.

    The stored action stays the policy's own float. A NaN in any action is an error.

    Args:
        in_keys_inv: The action keys to convert. The default is every one that needs it.

    Example:
        >>> import gymnasium, numpy as np
        >>> from torchrl_devicekit import GymnasiumEnv
        >>> space = gymnasium.spaces.Box(-2, 2, (1,), np.int8)
        >>> env = gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), np.float32, space)
        >>> GymnasiumEnv(env).append_transform(FloatAction()).action_spec.dtype
        torch.float32
    """

    def __init__(self, in_keys_inv: Sequence[Key] | None = None) -> None:
        super().__init__(in_keys_inv=in_keys_inv, out_keys_inv=in_keys_inv)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, limits in (self.get_plan() or {}).items():
            if limits is not None:
                convert_actions({key: limits}, tensordict)
            else:  # Agents in one group may have actions of different shapes, which are not one tensor.
                for node in list_nodes_with(tensordict, key):
                    _refuse_nan(node.get(as_path(key)[-1]), key)
        return tensordict

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """Make the converted actions float32, with bounds rounded inward."""
        keys = self._choose_keys(flatten_specs(action_spec))
        return map_spec(
            action_spec, lambda key, leaf: retype(leaf, torch.float32, key, inward=True) if key in keys else leaf
        )

    def __repr__(self) -> str:
        return f"FloatAction({f'in_keys_inv={self.in_keys_inv}' if self.in_keys_inv else ''})"

    def _make_plan(self, parent: EnvBase) -> ActionPlan:
        specs = flatten_specs(parent.full_action_spec)
        limits = {key: (*read_bounds(specs[key]), specs[key]) for key in self._choose_keys(specs)}
        return {key: limits.get(key) for key in parent.action_keys}

    def _choose_keys(self, specs: dict[Key, TensorSpec]) -> list[Key]:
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


def convert_actions(plan: ActionPlan, inputs: Entries) -> None:
    """Replace the policy's actions in ``inputs`` with the nearest ones that the env takes. A NaN is an error."""
    for key, limits in plan.items():
        action = inputs.get(key, None)
        if limits is not None and action is not None:
            low, high, spec = limits
            legal = torch.from_numpy(to_action(_fit_shape(as_array(action), spec.shape, key), low, high, key))
            set_entry(inputs, key, legal.to(spec.dtype), like=action)
        else:
            _refuse_nan(action, key)


def _refuse_nan(action: object, key: Key) -> None:
    if type(action) is np.ndarray:
        if action.dtype.kind == "f":
            refuse_nan(action, key)
    elif isinstance(action, torch.Tensor) and action.is_cpu and action.is_floating_point():
        refuse_nan(as_array(action), key)  # Only on the host: on a device the check would have to wait for it.


def _fit_shape(action: Array, shape: torch.Size, key: Key) -> Array:
    """Return ``action`` with ``shape`` as its last dimensions, of which -1 stands for any size."""
    if action.squeeze().shape == tuple(size for size in shape if size != 1):
        return action.reshape(shape)
    # Clamping would broadcast a wrong shape into a right one.
    last = action.shape[max(action.ndim - len(shape), 0) :]
    if len(last) != len(shape) or any(size not in (-1, found) for size, found in zip(shape, last, strict=True)):
        message = f"{key!r} has shape {action.shape}, expected shape {tuple(shape)}. {ACTION_FIX}"
        raise DeviceKitError(message, code="bad-action", key=key)
    return action


def _needs_float(spec: TensorSpec) -> bool:
    return is_box(spec) and spec.dtype not in (torch.float32, torch.float64) and not spec.dtype.is_complex
