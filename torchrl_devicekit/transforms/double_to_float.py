"""``DoubleToFloat``: float32 outside, the env's own floats inside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torchrl.envs
from tensordict import LazyStackedTensorDict, TensorDictBase, is_non_tensor, unravel_key
from tensordict.nn import dispatch
from torchrl.data import Bounded, Composite, Stacked, TensorSpec
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.arrays import Array, convert, round_bounds
from torchrl_devicekit.core.dtypes import PORTABLE, convert_tensor, to_numpy_dtype
from torchrl_devicekit.core.flat import Entries, Flat, Value, as_array, as_tensor, list_nodes_with, set_entry
from torchrl_devicekit.core.keys import Key, KeyPath, as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.specs import map_spec, retype
from torchrl_devicekit.specs.box import read_bounds
from torchrl_devicekit.transforms.chain import PlannedTransform, flatten_specs, require_keys
from torchrl_devicekit.transforms.exact_state import ROUNDED_DTYPES, ExactState

_DOUBLE = {torch.float64: torch.float32}
#: The torch dtype of each array dtype that may have to be downcast. NumPy has no bfloat16.
_TORCH_DTYPES = {to_numpy_dtype(dtype): dtype for dtype in PORTABLE if dtype is not torch.bfloat16}
_ARRAY_TARGETS: dict[object, np.dtype] = {dtype: to_numpy_dtype(target) for dtype, target in PORTABLE.items()}


@dataclass
class Plan:
    """What the specs before the transform ask of it."""

    #: The dtype in which each output leaves.
    outputs: dict[Key, torch.dtype]
    #: The dtype in which the env takes each action and state.
    inputs: dict[Key, torch.dtype]
    #: The state among them that float32 rounds.
    rounded: list[Key] = field(default_factory=list)
    #: Those whose shape differs from agent to agent, and which are therefore not one tensor.
    ragged: list[Key] = field(default_factory=list)
    #: The actions whose bounds are so close that no float32 lies between them. Each has the float32 value that the
    #: spec shows, and the legal float64 value that the env gets in its place.
    pinned: dict[Key, tuple[Array, Array]] = field(default_factory=dict)

    def restore(self, key: Key, value: Value) -> Value:
        """Convert an action or a state value to the env's dtype."""
        if key not in self.pinned:
            return _convert(value, self.inputs[key], key)
        array, (shown, legal) = as_array(value), self.pinned[key]
        return np.where(array == shown, legal, _convert(array, self.inputs[key], key))


def _convert(value: Value, dtype: torch.dtype, key: Key) -> Value:
    if isinstance(value, np.ndarray) and dtype is not torch.bfloat16:
        return convert(value, to_numpy_dtype(dtype), key)
    return convert_tensor(as_tensor(value), dtype, key)


def _unstack(node: TensorDictBase) -> list[TensorDictBase]:
    """Return the tensordicts that really hold the tensors of ``node``: the parts of a lazy stack, or ``node``."""
    if isinstance(node, LazyStackedTensorDict) and not is_non_tensor(node):
        return [inner for part in node.tensordicts for inner in _unstack(part)]
    return [] if is_non_tensor(node) else [node]


def _get_first_part(spec: TensorSpec) -> TensorSpec:
    """A stack of unlike specs reports float32, whatever its parts have."""
    return _get_first_part(spec.unbind(spec.dim)[0]) if isinstance(spec, Stacked) else spec


def _make_key_property(name: str, default: str) -> property:
    """A key list that is inferred anew whenever the env changes; the stock class keeps its first answer."""

    def get(self: DoubleToFloat) -> list[Key] | None:
        given = self.__dict__.get(f"_{name}")
        return getattr(self, default) if given is None else given

    def put(self: DoubleToFloat, keys: Key | Sequence[Key] | None) -> None:
        listed: Sequence[Key] = [keys] if isinstance(keys, (str, tuple)) else keys or []
        self.__dict__[f"_{name}"] = None if keys is None else [unravel_key(key) for key in listed]

    return property(get, put)


class DoubleToFloat(PlannedTransform[Plan], torchrl.envs.DoubleToFloat):
    """Downcasts float64 observations, rewards, state and actions to float32, and gives the env its own dtype back.

    A finite value that overflows is an error, and so is a key that the specs lack. State that comes back unedited
    keeps its float64 value, so rounding errors do not add up. Outside an env, as in a replay buffer, it picks its
    keys as TorchRL's ``DoubleToFloat`` does.

    Args:
        in_keys: The outputs to downcast. The default is every float64 output.
        out_keys: The keys to write them to. The default is ``in_keys``.
        in_keys_inv: The actions and state to convert back, by the keys that the env reads. The default is every
            float64 one.
        out_keys_inv: The keys that hold their float32 values. The default is ``in_keys_inv``.
        portable: Whether to also turn half floats into float32, and wide unsigned integers into signed ones.

    Example:
        >>> from torchrl_devicekit import GymnasiumEnv
        >>> env = GymnasiumEnv("Pendulum-v1", reward_dtype=torch.float64)
        >>> env.append_transform(DoubleToFloat()).reward_spec.dtype
        torch.float32
    """

    in_keys = _make_key_property("in_keys", "_inferred")
    out_keys = _make_key_property("out_keys", "in_keys")
    in_keys_inv = _make_key_property("in_keys_inv", "_inferred_inv")
    out_keys_inv = _make_key_property("out_keys_inv", "in_keys_inv")

    def __init__(
        self,
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
        in_keys_inv: Sequence[Key] | None = None,
        out_keys_inv: Sequence[Key] | None = None,
        *,
        portable: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.in_keys_inv = in_keys_inv  # The stock class takes in_keys alone to mean that actions stay float64.
        self.dtypes = PORTABLE if portable else _DOUBLE
        self.exact = ExactState()
        for name, keys, renamed in (("keys", in_keys, out_keys), ("keys_inv", in_keys_inv, out_keys_inv)):
            given, targets = self.__dict__.get(f"_in_{name}"), self.__dict__.get(f"_out_{name}")
            if keys is not None and renamed is not None and len(given or ()) != len(targets or ()):
                raise DeviceKitError(f"in_{name} is {given} and out_{name} is {targets}, expected equal lengths.")

    @property
    def has_keys(self) -> bool:
        """Whether it was given any keys, as opposed to finding them in the specs."""
        return any(keys is not None for keys in torchrl_compat.get_given_keys(self))

    @property
    def _inferred(self) -> list[Key] | None:
        return None if (plan := self.get_plan()) is None else list(plan.outputs)

    @property
    def _inferred_inv(self) -> list[Key] | None:
        if (plan := self.get_plan()) is None:
            return None if self.__dict__.get("_in_keys") is None else []
        return list(plan.inputs)

    @property
    def _inverse_keys(self) -> dict[Key, Key]:
        return dict(zip(self.in_keys_inv, self.out_keys_inv, strict=True))

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Convert the entries of ``tensordict`` in place."""
        return self._call(tensordict)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if self.__dict__.get("_in_keys") is None and self.__dict__.get("_out_keys") is None:
            # Look at the data, not the specs: a stock transform can turn float32 into float64 without saying so.
            for node in _unstack(next_tensordict):
                self.downcast_outputs(node)
            return next_tensordict
        if self.in_keys is None:
            raise DeviceKitError("DoubleToFloat has out_keys but no in_keys, and no env to find them in. Pass both.")
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            value = next_tensordict.get(in_key, None)
            if value is not None:
                next_tensordict.set(out_key, convert_tensor(value, self.dtypes.get(value.dtype, torch.float32), in_key))
            elif not self.missing_tolerance:
                raise KeyError(f"{self}: {in_key!r} is not among {list(next_tensordict.keys(True, True))}.")
        return next_tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if (plan := self.get_plan()) is not None:
            self.exact.keep(plan.rounded, next_tensordict)
        return self._call(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if (plan := self.get_plan()) is not None:
            self.exact.keep(plan.rounded, tensordict_reset, {} if tensordict is None else tensordict)
        return super()._reset(tensordict, tensordict_reset)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (plan := self.get_plan()) is None:
            return super()._inv_call(tensordict)
        self.restore_inputs(plan, self._inverse_keys, plan.rounded, tensordict)
        return tensordict

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        if tensordict is not None and (plan := self.get_plan()) is not None:
            # Without a mask this is no auto-reset, and its state is the caller's choice even if it equals the env's.
            automatic = any(key in tensordict for key in self.parent.reset_keys)
            self.restore_inputs(plan, self._inverse_keys, plan.rounded if automatic else [], tensordict)
        return tensordict

    def restore_inputs(self, plan: Plan, sources: Mapping[Key, Key], rounded: Sequence[Key], inputs: Entries) -> None:
        """Convert actions and state back to the env's dtypes, in place. The transform and its fast path call this.

        Args:
            plan: What ``get_plan()`` returns.
            sources: Each key that the env reads, with the key that holds its float32 value.
            rounded: The state keys that get their saved float64 value back, unless the caller has edited them.
            inputs: The inputs of a step or a reset.
        """
        if plan.ragged and isinstance(inputs, TensorDictBase):
            sources = {key: source for key, source in sources.items() if key not in plan.ragged}
            for key in plan.ragged:
                for node in list_nodes_with(inputs, key):
                    name = as_path(key)[-1]
                    node.set(name, plan.restore(key, node.get(name)))
        given = {key: value for key, source in sources.items() if (value := inputs.get(source, None)) is not None}
        if rounded:
            given |= self.exact.restore({key: given[key] for key in rounded if key in given})
        for key, value in given.items():
            set_entry(inputs, key, plan.restore(key, value), like=value)

    def get_memory(self) -> dict[str, Flat]:
        """Return the float64 values of the env's state."""
        self.get_plan()  # This makes them its own, if it shares them with a clone in another env.
        return self.exact.get_memory()

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        """Downcast actions, with bounds rounded inward, and state."""
        input_spec = input_spec.clone()
        for name, inward in (("full_action_spec", True), ("full_state_spec", False)):
            if input_spec[name] is not None:
                input_spec[name] = self._downcast_spec(input_spec[name], "keys_inv", inward)
        return input_spec

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """Downcast observations and rewards."""
        output_spec = output_spec.clone()
        for name in ("full_observation_spec", "full_reward_spec"):
            output_spec[name] = self.transform_observation_spec(output_spec[name])
        return output_spec

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Downcast a group of outputs, with bounds rounded as the data is."""
        return self._downcast_spec(observation_spec, "keys", inward=False)

    def downcast_outputs(self, outputs: Entries, path: KeyPath = ()) -> None:
        """Downcast every float64 entry in place, whatever its key. The transform and its fast path call this.

        Args:
            outputs: The outputs of a step or a reset, or one nested node of them.
            path: The key of that node, for error messages.
        """
        for key, value in list(outputs.items()):
            if type(value) is np.ndarray:  # Only a flat dict holds arrays.
                if (dtype := _TORCH_DTYPES.get(value.dtype)) in self.dtypes:
                    outputs[key] = convert(value, _ARRAY_TARGETS[dtype], key)
            elif not isinstance(value, torch.Tensor):
                for node in _unstack(value):
                    self.downcast_outputs(node, (*path, *as_path(key)))
            elif value.dtype in self.dtypes:
                result = convert_tensor(value, self.dtypes[value.dtype], (*path, *as_path(key)) if path else key)
                set_entry(outputs, key, result, like=value)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"exact": ExactState(), **state})  # The first release had no such attribute.

    def __repr__(self) -> str:
        if self.has_keys:
            return super().__repr__()
        return f"DoubleToFloat({'portable=True' if self.dtypes != _DOUBLE else ''})"

    def _downcast_spec(self, spec: Composite, keys: str, inward: bool) -> Composite:
        def downcast(key: Key, leaf: TensorSpec) -> TensorSpec:
            return retype(leaf, self.dtypes[leaf.dtype], key, inward=inward) if leaf.dtype in self.dtypes else leaf

        if not self.has_keys and self.container is not None:
            # No plan here: each transform that asks its parent for specs doubles the time to build them.
            return map_spec(spec, downcast)
        in_keys, out_keys = getattr(self, f"in_{keys}"), getattr(self, f"out_{keys}")
        if in_keys is None:
            raise NotImplementedError(f"DoubleToFloat needs an env or in_{keys} to transform a spec.")
        targets = dict(zip(in_keys, out_keys, strict=True))
        result = map_spec(spec, lambda key, leaf: downcast(key, leaf) if targets.get(key) == key else leaf)
        for key, leaf in flatten_specs(spec).items():
            if targets.get(key, key) != key:
                result[targets[key]] = downcast(key, leaf).clone()
        return result

    def _make_plan(self, parent: EnvBase) -> Plan:
        outputs = flatten_specs(parent.full_observation_spec, parent.full_reward_spec)
        actions, state = flatten_specs(parent.full_action_spec), flatten_specs(parent.full_state_spec)
        out_keys = self._choose_keys("in_keys", {key: _get_first_part(spec) for key, spec in outputs.items()})
        # A state key that is also an output must have one dtype in both specs.
        paired = [key for key in state if key in out_keys or key not in outputs]
        ragged = [key for key, spec in {**state, **actions}.items() if isinstance(spec, Stacked)]
        inputs = {key: _get_first_part(spec) for key, spec in {**state, **actions}.items()}
        inferred = {key: inputs[key] for key in (*paired, *actions)}
        given = self.__dict__.get("_in_keys_inv") is not None
        plan = Plan(
            {key: self.dtypes.get(outputs[key].dtype, torch.float32) for key in out_keys},
            {key: inputs[key].dtype for key in self._choose_keys("in_keys_inv", inputs if given else inferred)},
        )
        plan.ragged = [key for key in ragged if key in plan.inputs]
        whole_state = [key for key in plan.inputs if key not in actions and key not in plan.ragged]
        plan.rounded = [key for key in whole_state if plan.inputs[key] in ROUNDED_DTYPES]
        self.exact = self.exact.claim(parent.base_env)
        for key in plan.inputs.keys() & actions.keys():
            if isinstance(actions[key], Bounded) and actions[key].dtype == torch.float64:
                low, high = read_bounds(actions[key])
                shown = round_bounds(low, high, inward=True)[0]
                if (outside := np.isfinite(shown) & ((shown < low) | (shown > high))).any():
                    plan.pinned[key] = np.where(outside, shown, np.nan), low
        return plan

    def _choose_keys(self, argument: str, specs: dict[Key, TensorSpec]) -> list[Key]:
        given = self.__dict__.get(f"_{argument}")
        if given is None:
            return [key for key, spec in specs.items() if spec.dtype in self.dtypes]
        require_keys(self, argument, given, specs)
        for key in given:
            if specs[key].dtype not in (torch.float32, *self.dtypes):
                raise DeviceKitError(
                    f"DoubleToFloat has {key!r} in {argument}, which is {specs[key].dtype}; expected float64. "
                    "Leave it out, or use FloatAction for an action.",
                    code="bad-key",
                    key=key,
                )
        return given
