"""``PadSequences``: lists of any length as arrays of one length, with a mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from torchrl_devicekit.core import spaces as structure
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.keys import Key, KeyPath, as_key
from torchrl_devicekit.core.spaces import MASK, VALUES, PaddedSequence, join_parts, replace_parts, split_parts
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError
from torchrl_devicekit.libs.common.codecs import Codec
from torchrl_devicekit.wrappers.base import Converter


class PadSequences(Converter):
    """Turns each Sequence space into a Dict of ``values`` and ``mask``, so that lists of entities reach a learner.

    ``values`` has the items along a first dimension of ``max_length``, and zeros after them. ``mask`` is a MultiBinary
    with a 1 for each item. A sequence that is too long raises a ``DeviceKitError``; it is never cut. Of an action, the
    env gets the items that the mask marks. ``NormalizeObservation`` does not count the padding, and leaves it zero.

    The bounds of an observed Box grow to include zero, and a discrete space without a zero is padded with its value
    nearest to zero. The key of a sequence inside another goes through ``"values"``.

    Args:
        env: A Gymnasium env. Its sequences may be stacked or not, and hold numeric spaces, Dicts, Tuples or sequences.
        max_length: One length for all sequences, or a dict with a length for the key of each. The keys are those of
            ``make_env``'s data, such as ``"entities"`` or ``("team", "units")``.

    Example:
        >>> import gymnasium
        >>> space = spaces.Sequence(spaces.Box(-1, 1, (3,)))
        >>> env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda seen: (seen,), space)
        >>> observation, _ = PadSequences(env, 2).reset()
        >>> observation["values"].shape, observation["mask"].tolist()
        ((2, 3), [1, 0])
    """

    def __init__(self, env: Env, max_length: int | Mapping[Key, int]) -> None:
        super().__init__(env, max_length=max_length)
        observations = env.observation_space, structure.get_root_path(env.observation_space, "observation")
        actions = env.action_space, structure.get_root_path(env.action_space, "action")
        lengths = _parse_lengths(max_length, [*_find_sequences(*observations), *_find_sequences(*actions)])
        self._observations = _Tree(*observations, lengths, is_action=False)
        self._actions = _Tree(*actions, lengths, is_action=True)
        self.observation_space, self.action_space = self._observations.padded, self._actions.padded

    def _convert_observation(self, observation: object) -> object:
        return self._observations.pad(observation)

    def _convert_action(self, action: object) -> object:
        return self._actions.unpad(action)


class _Tree:
    """Pads the sequences in the samples of one space, whose key is ``path``."""

    def __init__(self, space: Space, path: KeyPath, lengths: Mapping[KeyPath, int], is_action: bool) -> None:
        self.space, self.path = space, path
        parts = _list_parts(space, path)
        ragged = {key: part for key, part in parts.items() if isinstance(part, spaces.Sequence)}
        self.sequences = {key: _Sequence(part, key, lengths, is_action) for key, part in ragged.items()}
        padded = (self.sequences[key].padded if key in self.sequences else part for key, part in parts.items())
        self.padded: Space = replace_parts(space, padded) if self.sequences else space

    def pad(self, value: object) -> object:
        return self._map_sequences(value, _Sequence.pad)

    def unpad(self, value: object) -> object:
        return self._map_sequences(value, _Sequence.unpad)

    def _map_sequences(self, value: object, method: Callable[[_Sequence, object], object]) -> object:
        if not self.sequences:
            return value
        parts = split_parts(self.space, value, self.path)
        parts.update({key: method(sequence, parts[key]) for key, sequence in self.sequences.items()})
        return join_parts(self.space, iter(parts.values()))


class _Sequence:
    """Pads the samples of one Sequence space. Each part of its padded items becomes one array, a column."""

    def __init__(self, space: spaces.Sequence, path: KeyPath, lengths: Mapping[KeyPath, int], is_action: bool) -> None:
        self.space, self.path, self.length = space, path, lengths[path]
        self.item = _Tree(space.feature_space, (*path, VALUES), lengths, is_action)
        parts = _list_parts(self.item.padded, self.item.path)
        columns = [_make_column(part, self.length, as_key(key), is_action) for key, part in parts.items()]
        self.boxes = [isinstance(part, spaces.Box) for part in parts.values()]
        self.blanks = [_make_blank(column) for column in columns]
        self.codecs = [Codec(as_key(key), b.shape[1:], b.dtype) for key, b in zip(parts, self.blanks, strict=True)]
        values = replace_parts(self.item.padded, iter(columns))
        self.padded: Space = PaddedSequence({VALUES: values, MASK: spaces.MultiBinary(self.length)})

    def pad(self, value: object) -> dict[str, object]:
        items = self._list_items(value)
        if len(items) > self.length:
            raise DeviceKitError(
                f"{as_key(self.path)!r} has {len(items)} items, expected at most {self.length}. "
                "Give PadSequences a larger max_length.",
                code="bad-value",
                key=as_key(self.path),
            )
        columns = [blank.copy() for blank in self.blanks]
        for index, item in enumerate(items):
            parts = split_parts(self.item.padded, self.item.pad(item), self.item.path)
            for column, codec, part in zip(columns, self.codecs, parts.values(), strict=True):
                column[index] = codec.encode(part)
        mask = (np.arange(self.length) < len(items)).astype(np.int8)
        return {MASK: mask, VALUES: join_parts(self.item.padded, iter(columns))}

    def unpad(self, value: object) -> object:
        parts, mask_key = split_parts(self.padded, value, self.path), (*self.path, MASK)
        filled = Codec(mask_key, (self.length,), bool).encode(parts.pop(mask_key))
        pairs = zip(self.codecs, parts.values(), strict=True)
        columns = [codec.encode(part, (self.length,))[filled] for codec, part in pairs]
        # A sample of a Box is an array even if it has no dimensions.
        parts_of_items = [
            map(np.asarray, column) if is_box else column for column, is_box in zip(columns, self.boxes, strict=True)
        ]
        rows = zip(*parts_of_items, strict=True)
        items = tuple(self.item.unpad(join_parts(self.item.padded, iter(row))) for row in rows)
        if not self.space.stack:
            return items
        stacked: Any = create_empty_array(self.item.space, len(items))
        return concatenate(self.item.space, items, stacked) if items else stacked

    def _list_items(self, value: Any) -> list[object]:
        """A stacked sample has the form of one item, with an array of all the items in each of its parts."""
        item = self.item
        try:
            if not self.space.stack:
                return list(value)
            columns = split_parts(item.space, value, item.path).values()
            return [join_parts(item.space, iter(row)) for row in zip(*columns, strict=True)]
        except (TypeError, ValueError) as error:
            message = f"{as_key(self.path)!r} holds {value!r:.60}, expected a sample of {self.space}. {SPACE_FIX}"
            raise DeviceKitError(message, code="bad-value", key=as_key(self.path)) from error


def _list_parts(space: Space, path: KeyPath) -> dict[KeyPath, Space]:
    parts = structure.walk_space(space, path=path)
    return {key: part for key, part, _ in parts if not isinstance(part, structure.CONTAINERS)}


def _find_sequences(space: Space, path: KeyPath) -> Iterator[KeyPath]:
    for key, part in _list_parts(space, path).items():
        if isinstance(part, spaces.Sequence):
            yield key
            yield from _find_sequences(part.feature_space, (*key, VALUES))


def _parse_lengths(max_length: int | Mapping[Key, int], paths: list[KeyPath]) -> dict[KeyPath, int]:
    if not isinstance(max_length, Mapping):
        require_count("max_length", max_length)
        return dict.fromkeys(paths, int(max_length))
    lengths = {tuple(map(str, key if isinstance(key, tuple) else [key])): size for key, size in max_length.items()}
    if lengths.keys() != set(paths):
        raise DeviceKitError(
            f"max_length has the keys {list(max_length)}, expected {list(map(as_key, paths))}, which are those of the "
            "env's Sequence spaces. Give a length for each, or one number for all.",
            code="bad-key",
        )
    for path, length in lengths.items():
        require_count(f"max_length[{as_key(path)!r}]", length)
    return {path: int(length) for path, length in lengths.items()}


def _make_column(space: Space, length: int, key: Key, is_action: bool) -> Space:
    """Return the space of ``length`` samples of ``space``. An observed Box grows to hold the zeros that pad it."""

    def repeat(value: object) -> Array:
        return np.repeat(np.asarray(value)[None], length, 0)

    if isinstance(space, spaces.Box):
        low, high, zero = space.low, space.high, np.zeros((), space.dtype)
        if not is_action:
            low, high = np.minimum(low, zero), np.maximum(high, zero)
        return spaces.Box(repeat(low), repeat(high), dtype=zero.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((length, *space.shape))
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return spaces.MultiDiscrete(repeat(sizes), np.dtype(space.dtype).type, start=repeat(space.start))
    raise DeviceKitError(
        f"{key!r} has the space {type(space).__name__}, which cannot be padded. Expected Box, Discrete, MultiDiscrete, "
        "MultiBinary, or a Dict, Tuple or Sequence of these: encode it as one of them.",
        code="bad-space",
        key=key,
    )


def _make_blank(column: Space) -> Array:
    """Return a sample that is all padding: zeros, or for categories without a zero, the one nearest to it."""
    blank = np.zeros(column.shape or (), column.dtype)
    if isinstance(column, spaces.MultiDiscrete):
        return np.asarray(np.clip(blank, column.start, column.start + column.nvec - 1))
    return blank
