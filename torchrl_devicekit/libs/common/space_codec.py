"""``SpaceCodec``: where each part of a Gymnasium observation or action stands in the tensordict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from torchrl_devicekit.core.arrays import FLOAT32, choose_host_dtype
from torchrl_devicekit.core.keys import Key, as_key
from torchrl_devicekit.core.spaces import (
    CONTAINERS,
    get_parts,
    get_root_path,
    is_text,
    join_parts,
    make_space_error,
    split_parts,
    walk_space,
)
from torchrl_devicekit.libs.common.codecs import BoxCodec, Codec, DiscreteCodec, TextCodec


class SpaceCodec:
    """The codecs of a whole space, one for each part.

    Args:
        space: A Gymnasium space.
        name: ``"observation"`` or ``"action"``. A Dict's keys stand at the root, and anything else under this name.
        categorical: Whether discrete values are indices, and not one-hot vectors.
        group: The group of agents that the space belongs to, if any. All keys then start with ``(group, name)``.
    """

    def __init__(self, space: Space, name: str, categorical: bool, group: str | None = None) -> None:
        self.space, self.name = space, name
        self._root = (group, name) if group is not None else get_root_path(space, name)
        self.codecs = [
            self._make_codec(as_key(path), part, categorical)
            for path, part, _ in walk_space(space, path=self._root)
            if not isinstance(part, CONTAINERS)
        ]
        self._only_key = None if isinstance(space, CONTAINERS) else self.codecs[0].key
        #: For a Dict without containers in it, which needs no walk, the key of each of its parts.
        is_flat = isinstance(space, spaces.Dict) and not any(isinstance(part, CONTAINERS) for part in space.values())
        self._keys = dict(zip(get_parts(space), (codec.key for codec in self.codecs), strict=True)) if is_flat else None

    def split(self, value: object) -> dict[Key, Any]:
        """Return the part of an observation that each codec takes, by key."""
        if self._only_key is not None:
            return {self._only_key: value}
        if self._keys is not None and isinstance(value, dict) and value.keys() == self._keys.keys():
            return {key: value[name] for name, key in self._keys.items()}
        return {as_key(path): part for path, part in split_parts(self.space, value, self._root, self.name).items()}

    def join(self, parts: Sequence[Any]) -> Any:
        """Build an action from a value for each codec."""
        return parts[0] if self._only_key is not None else join_parts(self.space, iter(parts))

    def _make_codec(self, key: Key, space: Space, categorical: bool) -> Codec:
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            return DiscreteCodec(key, space, one_hot=not categorical)
        if isinstance(space, spaces.MultiBinary):
            return BoxCodec(key, space, space.dtype)
        if isinstance(space, spaces.Box) and (dtype := choose_host_dtype(space.low.dtype)) is not None:
            # An env that declares float16 and returns more must not be rounded to it.
            return BoxCodec(key, space, FLOAT32 if dtype == "float16" and self.name == "observation" else dtype)
        if isinstance(space, spaces.Space) and is_text(space):
            return TextCodec(key, space)
        raise make_space_error(space, key)
