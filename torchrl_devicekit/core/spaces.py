"""The structure of Gymnasium spaces. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from torchrl_devicekit.core.keys import Key, KeyPath, as_key
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError

#: Spaces whose samples are numbers in a fixed shape.
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
#: Spaces whose samples are made of the samples of other spaces.
CONTAINERS = (spaces.Dict, spaces.Tuple)
#: Spaces whose samples change in size or structure.
RAGGED = (spaces.Sequence, spaces.Graph, spaces.OneOf)
#: What :func:`walk_space` yields for a value when it was given none.
NO_VALUE = object()

#: The two parts of a :class:`PaddedSequence`.
VALUES, MASK = "values", "mask"

_SPEC_ATTRIBUTES = frozenset({"shape", "device", "dtype", "space"})


class PaddedSequence(spaces.Dict):
    """What ``PadSequences`` makes of a Sequence. Its class tells it from a user's Dict with the same keys."""


@batch_space.register(PaddedSequence)
def _batch_padded_sequence(space: PaddedSequence, n: int = 1) -> Space:
    """Where Gymnasium stacks samples, as ``FrameStackObservation`` does, the class and the mask's kind must stay."""
    mask = spaces.MultiBinary((n, *(space[MASK].shape or ())), seed=deepcopy(space[MASK].np_random))
    return PaddedSequence({VALUES: batch_space(space[VALUES], n), MASK: mask}, seed=deepcopy(space.np_random))


def get_root_path(space: Space, name: str) -> KeyPath:
    """Return where a single agent's space stands in the data: a Dict's keys at the root, any other under ``name``."""
    return () if isinstance(space, spaces.Dict) else (name,)


def get_parts(space: Space) -> dict[Any, Space]:
    """Return the parts of a Dict or Tuple space by their name or index. Any other space has none."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def walk_space(space: Space, value: Any = NO_VALUE, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space, Any]]:
    """Yield the path, the space and the part of ``value`` for ``space`` and for each space inside it.

    A container comes before its parts, so the caller can check its value before the walk indexes into it.

    >>> [(path, value) for path, _, value in walk_space(spaces.Tuple([spaces.Discrete(2)]), (1,))]
    [((), (1,)), (('0',), 1)]
    """
    yield path, space, value
    for index, part in get_parts(space).items():
        yield from walk_space(part, value if value is NO_VALUE else value[index], (*path, str(index)))


def join_parts(space: Space, values: Iterator[object]) -> Any:
    """Build a sample of ``space`` from a value for each space in it that is no container, in the order of the walk."""
    if not isinstance(space, CONTAINERS):
        return next(values)
    joined = {index: join_parts(part, values) for index, part in get_parts(space).items()}
    return joined if isinstance(space, spaces.Dict) else tuple(joined.values())


def replace_parts(space: Space, parts: Iterator[Any]) -> Space:
    """Return ``space`` with ``parts`` in place of the spaces in it that are no containers, in the order of the walk."""
    if not isinstance(space, CONTAINERS):
        return next(parts)
    replaced = {index: replace_parts(part, parts) for index, part in get_parts(space).items()}
    # As pairs, since a Dict sorts the keys of a dict.
    kind = PaddedSequence if isinstance(space, PaddedSequence) else spaces.Dict
    return kind(list(replaced.items())) if isinstance(space, spaces.Dict) else spaces.Tuple(replaced.values())


def split_parts(space: Space, value: object, path: KeyPath, name: str = "the value") -> dict[KeyPath, Any]:
    """Return the part of ``value`` for each space in ``space`` that is no container, by its path under ``path``.

    A container that lacks a part is an error, which calls a Dict at the root ``name``.
    """
    parts = {}
    for key, inner, part in walk_space(space, value, path):
        if isinstance(inner, CONTAINERS):
            _require_parts(inner, part, as_key(key) if key else name)
        else:
            parts[key] = part
    return parts


def is_text(space: Space) -> bool:
    """Return whether ``space`` holds strings, as Text and MiniGrid's MissionSpace do."""
    # Envs assign a class such as np.float32 to a space's dtype. None counts as float64.
    return isinstance(space, spaces.Text) or (np.dtype(space.dtype).kind == "U" and not space.shape)


def make_space_error(space: object, key: Key) -> DeviceKitError:
    """Return the error for a space whose values do not fit in tensors of a fixed shape."""
    is_sequence = isinstance(space, spaces.Sequence)
    fix = "in torchrl_devicekit.wrappers.PadSequences" if is_sequence else "to pad or encode it as one"
    return DeviceKitError(
        f"{key!r} has the space {type(space).__name__}, which has no fixed layout in tensors. Expected Box, Discrete, "
        f"MultiDiscrete, MultiBinary, Text, or a Dict or Tuple of these: wrap the env {fix}.",
        code="bad-space",
        key=key,
    )


def require_settable(path: KeyPath) -> None:
    """Raise if a key has a name that TorchRL's ``Composite`` keeps for its own attributes."""
    for name in _SPEC_ATTRIBUTES.intersection(path):
        raise DeviceKitError(
            f"The key {as_key(path)!r} cannot be used, since a TorchRL spec takes {name!r} for its own attribute. "
            "Rename it in the env, for instance with gymnasium.wrappers.TransformObservation.",
            code="bad-key",
            key=as_key(path),
        )


def _require_parts(space: spaces.Dict | spaces.Tuple, value: Any, key: Key) -> None:
    if isinstance(space, spaces.Dict):
        fits = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
    else:
        fits = hasattr(value, "__len__") and not isinstance(value, Mapping) and len(value) == len(space)
    if not fits:
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
        message = f"{key!r} holds {found}, expected the parts {list(get_parts(space))}. {SPACE_FIX}"
        raise DeviceKitError(message, code="bad-value", key=key)
