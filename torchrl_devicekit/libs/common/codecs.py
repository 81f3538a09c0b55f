"""Codecs: each checks and converts the values of one key, between the env's form and the tensordict's.

``encode`` goes from the env to the tensordict, and ``decode`` takes an action the other way. None needs torch.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from torchrl_devicekit.core.arrays import FLOAT64, Array, Shape, convert, describe_first, refuse_nan
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import ACTION_FIX, SPACE_FIX, DeviceKitError

_REWARD_FIX = "Return one number, or declare the shape of a vector reward in the env's reward_space."
_INT64 = np.dtype(np.int64)
_MOST_DECODED = 256


def make_value_error(key: Key, problem: str) -> DeviceKitError:
    """Return the error for a value that does not fit what was declared for ``key``."""
    return DeviceKitError(f"{key!r} {problem}", code="bad-value", key=key)


def make_action_error(key: Key, problem: str) -> DeviceKitError:
    """Return the error for an action that the env cannot take."""
    return DeviceKitError(f"{key!r} {problem} {ACTION_FIX}", code="bad-action", key=key)


def parse_array(value: object, key: Key) -> Array:
    """Return whatever an env returned as an array that may share its memory."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())  # An env that returns tensors has imported torch.
    if isinstance(value, tensor):
        from torchrl_devicekit.core.dtypes import to_array

        return to_array(value)
    if isinstance(value, (list, tuple)) and any(isinstance(item, tensor) for item in value):
        value = [parse_array(item, key) for item in value]
    if np.ma.is_masked(value):
        raise make_value_error(key, "holds masked values, expected numbers. Fill them in the env, with filled().")
    try:
        array = np.asarray(value)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise make_value_error(
            key, f"holds {value!r:.60}, expected a number or a regular array. Convert it in the env."
        ) from error


def fit_shape(array: Array, shape: Shape, key: Key, fix: str) -> Array:
    """Return ``array`` in ``shape``, if the two differ only by dimensions of size one."""
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        found = "holds None" if array.dtype == object and array.size == 1 and array.item() is None else "has shape"
        raise make_value_error(key, f"{found} {array.shape}, expected shape {shape}. {fix}")
    return array.reshape(shape)


def as_number(value: object, key: str) -> float:
    """Return a reward or flag of any numeric type as a float."""
    if isinstance(value, (float, int, np.bool_, np.floating, np.integer)):
        return float(value)
    array = fit_shape(parse_array(value, key), (), key, _REWARD_FIX if key == "reward" else "Return one flag.")
    if array.dtype.kind in "biuf":
        return float(array)
    if array.dtype == object and hasattr(array.item(), "__float__"):
        return float(array.item())
    raise make_value_error(key, f"holds {value!r:.60}, expected a number. Correct what the env's step returns.")


class Codec:
    """Numbers that stand under ``key`` in ``shape`` and ``dtype``. ``fix`` ends the error for a value that differs."""

    #: The Gymnasium space that describes the values, if any does.
    space: Space | None = None

    def __init__(self, key: Key, shape: Shape, dtype: DTypeLike, fix: str | None = None) -> None:
        self.key, self.shape, self.dtype, self.fix = key, shape, np.dtype(dtype), fix
        #: The dtype and shape in which the env takes it as an action.
        self.declared, self.declared_shape = self.dtype, self.shape

    @property
    def signature(self) -> tuple[object, ...]:
        """What two codecs must have in common for their values to stack."""
        return self.key, self.shape, self.dtype.name, isinstance(self.space, spaces.MultiBinary)

    def encode(self, value: object, batch: Shape = ()) -> Any:
        """Return ``value``, or a ``batch`` of them, in this shape and dtype. It may share memory with ``value``."""
        shape = batch + self.shape
        if type(value) is np.ndarray and value.dtype == self.dtype and value.shape == shape:
            return value
        fix = self.fix or SPACE_FIX
        return convert(fit_shape(parse_array(value, self.key), shape, self.key, fix), self.dtype, self.key, self.fix)

    def fit_action(self, action: Array, batch: Shape) -> Array:
        """Return a ``batch`` of actions in this shape, or raise."""
        return fit_shape(action, batch + self.shape, self.key, ACTION_FIX)

    def decode(self, action: Array, batch: Shape) -> Array:
        """Return what :meth:`fit_action` gave as the env declared it, in new memory."""
        raise NotImplementedError

    def decode_one(self, action: Array) -> Any:
        """Return the action of an env that is in no batch."""
        return self.unbatch(self.decode(self.fit_action(action, ()), ())[None])[0]

    def unbatch(self, actions: Array) -> list[Any]:
        """Return each env's action out of what :meth:`decode` gave."""
        return list(actions) if actions.ndim > 1 else [actions[index, ...] for index in range(len(actions))]

    def allocate_actions(self, count: int) -> Array:
        """Return room for what :meth:`decode` gives for ``count`` envs."""
        return np.zeros((count, *self.declared_shape), self.declared)


class RewardCodec(Codec):
    """The reward of a single agent: one number, or a vector of ``shape``."""

    def __init__(self, shape: Shape = ()) -> None:
        super().__init__("reward", shape, FLOAT64, _REWARD_FIX)

    def encode(self, value: object, batch: Shape = ()) -> Any:
        if batch or self.shape:
            return super().encode(value, batch)
        return value if isinstance(value, float) else as_number(value, "reward")


class FlagCodec(Codec):
    """Done flags, or a mask."""

    def __init__(self, key: Key, shape: Shape = (), fix: str | None = None) -> None:
        super().__init__(key, shape, bool, fix)

    def encode(self, value: object, batch: Shape = ()) -> Any:
        if batch or self.shape:
            return super().encode(value, batch)
        return value if type(value) is bool else bool(as_number(value, str(self.key)))


class BoxCodec(Codec):
    """A Box or a MultiBinary."""

    def __init__(self, key: Key, space: spaces.Box | spaces.MultiBinary, dtype: DTypeLike) -> None:
        super().__init__(key, space.shape, dtype)
        self.space, self.declared = space, np.dtype(space.dtype)
        self.binary = isinstance(space, spaces.MultiBinary)

    def decode(self, action: Array, batch: Shape) -> Array:
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if self.binary and (wrong := (action != 0) & (action != 1)).any():
            raise make_action_error(self.key, f"holds {describe_first(action, wrong)}, expected 0 or 1.")
        if action.dtype == self.declared:
            return action.copy()
        return convert(action, self.declared, self.key, "Add FloatAction to round and clamp it, as make_env does.")

    def decode_one(self, action: Array) -> Array:
        if action.shape == self.shape and action.dtype == self.declared and action.dtype.kind == "f":
            refuse_nan(action, self.key)
            return action.copy()
        return super().decode_one(action)


class DiscreteCodec(Codec):
    """A Discrete or a MultiDiscrete, as one-hot vectors end to end or as indices counted from 0."""

    def __init__(self, key: Key, space: spaces.Discrete | spaces.MultiDiscrete, one_hot: bool) -> None:
        self.scalar = isinstance(space, spaces.Discrete)
        self.sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, dtype=_INT64)
        super().__init__(key, (int(self.sizes.sum()),) if one_hot else self.sizes.shape, _INT64)
        self.space, self.declared, self.one_hot = space, np.dtype(space.dtype), one_hot
        self.start, self.declared_shape = np.asarray(space.start, dtype=_INT64), self.sizes.shape
        self.offsets = np.cumsum(self.sizes) - self.sizes.ravel()
        self.spans = [slice(int(at), int(at + size)) for at, size in zip(self.offsets, self.sizes.ravel(), strict=True)]
        # A Discrete's own values, as Python integers: NumPy takes ten times as long over one number.
        self._values = range(int(self.start), int(self.start) + int(self.sizes)) if self.scalar else range(0)
        # For the same reason, the value of each action that it has been given.
        self._decoded: dict[tuple[object, ...], Any] = {}

    @property
    def signature(self) -> tuple[object, ...]:
        return *super().signature, self.scalar, self.sizes.tolist()

    def encode(self, value: Any, batch: Shape = ()) -> Array:
        if type(value) in (int, np.int64) and not batch and int(value) in self._values:
            if not self.one_hot:
                return np.array(value - self._values.start, _INT64)
            result = np.zeros(self.shape, _INT64)
            result[value - self._values.start] = 1
            return result
        array = fit_shape(parse_array(value, self.key), batch + self.sizes.shape, self.key, SPACE_FIX)
        array = convert(array, _INT64, self.key)
        self._require_range(array, self.start, SPACE_FIX)
        index = np.asarray(array - self.start)
        if not self.one_hot:
            return index
        result = np.zeros(batch + self.shape, _INT64)
        np.put_along_axis(result, self.offsets + index.reshape(*batch, len(self.spans)), 1, -1)
        return result

    def decode(self, action: Array, batch: Shape) -> Array:
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if not self.one_hot:
            index = convert(action, _INT64, self.key, ACTION_FIX)
            if np.count_nonzero(index.view(np.uint64) >= self.sizes.view(np.uint64)):  # Negatives wrap around.
                self._require_range(index, np.zeros_like(self.start), ACTION_FIX)
        elif self.scalar:
            index = self._find_hot_index(action)
        else:
            index = np.stack([self._find_hot_index(action[..., span]) for span in self.spans], -1)
            index = index.reshape(batch + self.sizes.shape)
        return np.asarray(index + self.start, dtype=self.declared)

    def decode_one(self, action: Array) -> Any:
        given = action.tobytes(), action.dtype, action.shape
        value = self._decoded.get(given)
        if value is None:
            value = super().decode_one(action)
            if self.scalar and len(self._decoded) < _MOST_DECODED and not action.dtype.hasobject:
                self._decoded[given] = value
        return value

    def unbatch(self, actions: Array) -> list[Any]:
        return list(actions) if self.scalar else super().unbatch(actions)

    def _find_hot_index(self, vectors: Array) -> Array:
        marked = vectors.any(-1)
        if np.count_nonzero(marked) < marked.size:
            raise make_action_error(self.key, "is all zeros, expected a one-hot vector.")
        return vectors.argmax(-1)  # Not exactly one: TorchRL's Q-value actor marks every tie.

    def _require_range(self, array: Array, start: Array, fix: str) -> None:
        wrong = (array < start) | (array >= start + self.sizes)
        if wrong.any():
            first, last = start.tolist(), (start + self.sizes - 1).tolist()
            raise make_value_error(self.key, f"holds {describe_first(array, wrong)}, expected {first} to {last}. {fix}")


class TextCodec(Codec):
    """A string, kept in an array of objects. Without a ``space``, ``example`` stands in its spec."""

    def __init__(self, key: Key, space: Space | None = None, example: str = "") -> None:
        super().__init__(key, (), object)
        self.space, self.example = space, example

    def encode(self, value: Any, batch: Shape = ()) -> Any:
        if batch:
            return fit_shape(np.array([self.encode(item) for item in value], dtype=object), batch, self.key, SPACE_FIX)
        if not isinstance(value, str):
            raise make_value_error(self.key, f"holds {value!r:.60}, expected a string. Correct the env or its space.")
        return str(value)

    def decode(self, action: Array, batch: Shape) -> Array:
        if not all(isinstance(item, str) for item in action.flat):
            raise make_action_error(self.key, f"holds {action.tolist()!r:.60}, expected a string.")
        return action

    def unbatch(self, actions: Array) -> list[Any]:
        return list(actions)


class GroupCodec(Codec):
    """The values of a group of agents, stacked. ``agents`` holds each agent's codec, all with one signature."""

    def __init__(self, agents: Sequence[Codec]) -> None:
        super().__init__(agents[0].key, (len(agents), *agents[0].shape), agents[0].dtype)
        self.agents = agents

    @property
    def signature(self) -> tuple[object, ...]:
        return len(self.agents), *self.agents[0].signature

    def decode_agents(self, action: Array, acting: Array) -> list[Array]:
        """Return each agent's decoded actions for a batch of envs. Only those of ``acting`` agents are looked at."""
        if acting.all():
            return [codec.decode(action[:, row], (len(action),)) for row, codec in enumerate(self.agents)]
        columns = [codec.allocate_actions(len(action)) for codec in self.agents]
        for row in np.flatnonzero(acting.any(0)).tolist():
            chosen = action[acting[:, row], row]
            columns[row][acting[:, row]] = self.agents[row].decode(chosen, (len(chosen),))
        return columns
